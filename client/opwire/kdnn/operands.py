"""Checks KDNN's tensors under their own names, and gives results their dtype and layout."""

from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, tensor
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.prims.core import require_dtype, require_rank, require_shape
from opwire.prims.dtypes import DType
from opwire.prims.layout import Shape


def operand(
    name: str,
    value: TensorLike,
    kinds: frozenset[DType],
    form: int | Shape,
    beside: Tensor | None = None,
) -> Tensor:
    """`value` as a tensor that is not empty and has the rank, or the shape, that `form` gives."""
    x = tensor(value, beside)
    require_dtype(name, x.layout.spec, kinds)
    if isinstance(form, int):
        require_rank(name, x.layout.spec, form, form)
    else:
        require_shape(name, x.layout.spec, form)
    if not x.size:
        raise ValueError(f"{name} has shape {x.shape}; expected every extent to be at least 1")
    return x


def laid_out_as(source: Tensor, result: Tensor) -> Tensor:
    """A floating-point `result` with the dtype and the layout tag of `source`, of the same rank."""
    strides = source.layout.strides
    if source.layout.contiguous or 0 in strides:
        if result.layout.contiguous:
            return cast(result, source.dtype)
        return bind(prims.cast, result, dtype=source.dtype)
    order = tuple(sorted(range(source.ndim), key=lambda axis: -abs(strides[axis])))
    return bind(prims.cast, result, dtype=source.dtype, order=order)
