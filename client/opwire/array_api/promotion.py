"""Turns operands into tensors of one dtype. The rules are NumPy's: Python numbers are weak."""

from collections.abc import Iterable
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from opwire import prims
from opwire.array_api import conversion
from opwire.array_api.detached import DetachedFloat
from opwire.array_api.dispatch import bind
from opwire.array_api.ordering import following
from opwire.array_api.tensor import Scalar, Tensor, TensorLike
from opwire.array_api.traced_numbers import TracedFloat, TracedInt, TracedNumber
from opwire.prims import dtypes
from opwire.prims.dtypes import DType, promote_types
from opwire.prims.layout import Shape
from opwire.runtime.context import Context

DEFAULT_DTYPES: dict[type, DType] = {
    bool: dtypes.bool_,
    int: dtypes.int64,
    float: dtypes.float64,
    complex: dtypes.complex128,
    TracedInt: dtypes.int64,
    TracedFloat: dtypes.float64,
}


def scalar(value: Scalar, dtype: DType, context: Context | None = None) -> Tensor:
    """A read-only tensor of shape () that travels inside the calls that use it."""
    # Negative zero is left out of the cache, which could not tell it from zero.
    if context is None and type(value) in (int, float) and (value or str(value) != "-0.0"):
        return _cached_scalar(value, dtype)
    if isinstance(value, TracedNumber) and value.is_live:
        return value.tape.scalar(value, dtype, context)
    if isinstance(value, complex) and dtype in dtypes.REAL:
        raise TypeError(f"{value} is complex; expected a real number for dtype {dtype}")
    with np.errstate(over="ignore"):
        return conversion.constant(np.array(value, dtype), context)


@lru_cache(maxsize=1024, typed=True)
def _cached_scalar(value: float, dtype: DType) -> Tensor:
    with np.errstate(over="ignore"):
        return conversion.constant(np.array(value, dtype), None)


def tensor(value: TensorLike, *beside: object) -> Tensor:
    """`value` as a tensor. Host data goes to the context of the first tensor in `beside`."""
    if isinstance(value, Tensor):
        return value
    context = next((x.buffer.context for x in beside if isinstance(x, Tensor)), None)
    return conversion.asarray(value, device=context)


def number_or_tensor(value: TensorLike, *beside: object) -> Any:
    """A Python number as it is, since it has no dtype yet, and anything else as a `tensor`."""
    if type(value) is DetachedFloat:
        return value.as_operand()
    return value if type(value) in DEFAULT_DTYPES else tensor(value, *beside)


def cast(x: Tensor, dtype: DType, order: Shape | None = None) -> Tensor:
    """`x` itself if it has `dtype`, else a converted copy, in the memory order given or its own."""
    if x.layout.dtype is dtype:
        return x
    # A caller would take it for an integer, as it does whatever is not among the floats.
    dtypes.refuse_float8(x.layout.dtype)
    return bind(prims.cast, x, dtype=dtype, **({"order": order} if order else following(x)))


def wide(x: Tensor, order: Shape | None = None) -> Tensor:
    """`x` in the dtype that arithmetic on it is done in: float32 for 16-bit floats."""
    return cast(x, dtypes.accumulator(x.dtype), order)


def inexact(dtype: DType) -> DType:
    """The dtype in which a function such as `sin` works on `dtype`."""
    return dtype if dtype in dtypes.INEXACT else dtypes.float64


def floating(value: TensorLike) -> Tensor:
    """`value` as a tensor, with integers and booleans turned to float64."""
    x = tensor(value)
    return cast(x, inexact(x.dtype))


def common_dtype(strong: Iterable[DType], weak: Iterable[type] = ()) -> DType:
    """The dtype in which tensors of the `strong` dtypes and numbers of the `weak` types meet."""
    strong, weak = list(strong), list(weak)
    dtype = reduce(promote_types, strong or [DEFAULT_DTYPES[kind] for kind in weak])
    for kind in weak:
        if kind is complex and dtype in dtypes.FLOATING:
            dtype = promote_types(dtype, dtypes.complex64)
        elif (kind is int and dtype is dtypes.bool_) or (
            kind in (float, complex) and dtype not in dtypes.INEXACT
        ):
            dtype = DEFAULT_DTYPES[kind]
    return dtype


def promoted(*values: TensorLike, to_inexact: bool = False) -> list[Tensor]:
    """The values as tensors of their common dtype. Numbers among them become `scalar`s."""
    first = next((x for x in values if isinstance(x, Tensor)), None)
    operands = [number_or_tensor(x, first) for x in values]
    dtype = common_dtype(
        [x.dtype for x in operands if isinstance(x, Tensor)],
        [x.__class__ for x in operands if not isinstance(x, Tensor)],
    )
    if to_inexact:
        dtype = inexact(dtype)
    return [cast(x, dtype) if isinstance(x, Tensor) else scalar(x, dtype) for x in operands]
