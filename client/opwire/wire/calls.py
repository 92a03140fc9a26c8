"""A checked call of a primitive. Client and server build it from a signature in the same way."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from opwire.prims import dtypes
from opwire.prims.core import PRIMITIVES, Attrs, Primitive
from opwire.prims.layout import Layout, Shape, dense, strided
from opwire.wire.errors import NotFoundError
from opwire.wire.messages import Signature, TensorLayout


class Call:
    """A primitive with its attributes and the layouts of its inputs and outputs."""

    __slots__ = ("attrs", "inputs", "order", "outputs", "primitive")

    def __init__(
        self, primitive: Primitive, inputs: Sequence[Layout], attrs: Attrs, order: Shape | None
    ) -> None:
        self.primitive = primitive
        self.inputs = tuple(inputs)
        self.attrs = _typed_attrs(primitive, attrs)
        self.order = order
        specs = primitive.infer([layout.spec for layout in inputs], self.attrs)
        self.outputs = tuple(
            dense(dtype, shape, None if position else order)
            for position, (dtype, shape) in enumerate(specs)
        )
        if primitive.writes:
            for target in inputs[: len(inputs) // 2]:
                require_writable(target)

    @classmethod
    def from_signature(cls, signature: Signature) -> "Call":
        if signature.op not in PRIMITIVES:
            raise NotFoundError(f"there is no primitive named {signature.op!r}")
        inputs = [layout_from(message) for message in signature.inputs]
        return cls(PRIMITIVES[signature.op], inputs, signature.attrs, signature.order)

    def signature(self) -> Signature:
        inputs = [layout_message(layout) for layout in self.inputs]
        attrs = msgspec.to_builtins(self.attrs, enc_hook=_plain)
        return Signature(self.primitive.name, inputs, attrs, self.order)


def require_writable(target: Layout) -> None:
    if target.overlaps_itself():
        raise ValueError(
            f"the target, of shape {target.shape}, holds an element more than once, "
            "as a broadcast does; write to a copy of it"
        )


def layout_message(layout: Layout) -> TensorLayout:
    # `dtype.name` is worked out in Python on every access.
    name = _DTYPE_NAMES[layout.dtype]
    is_default = layout is dense(layout.dtype, layout.shape)
    return TensorLayout(name, layout.shape, None if is_default else layout.strides)


def layout_from(message: TensorLayout) -> Layout:
    dtype = dtype_named(message.dtype)
    if message.strides is None:
        return dense(dtype, message.shape)
    return strided(dtype, message.shape, message.strides)


def dtype_named(name: object) -> dtypes.DType:
    if not isinstance(name, str) or name not in dtypes.BY_NAME:
        raise TypeError(f"dtype {name!r} is not known; expected one of {', '.join(dtypes.BY_NAME)}")
    return dtypes.BY_NAME[name]


_DTYPE_NAMES = {dtype: name for name, dtype in dtypes.BY_NAME.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, np.dtype):
        return _DTYPE_NAMES[value]
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"got a {type(value).__name__} where a number or a name was expected")


def _typed_attrs(primitive: Primitive, attrs: Attrs) -> dict[str, Any]:
    try:
        typed = msgspec.convert(
            msgspec.to_builtins(attrs, enc_hook=_plain),
            primitive.attrs_type,
            dec_hook=lambda _, name: dtype_named(name),
        )
    except msgspec.ValidationError as error:
        raise TypeError(str(error).replace("`$.", "`")) from None
    return msgspec.structs.asdict(typed)
