"""Each operator's checks, in the vendor's order, and the work that follows from them."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from opwire import prims
from opwire.aclnn.descriptors import int_array_value, scalar_value
from opwire.array_api.conversion import constant
from opwire.array_api.dispatch import bind, copy_into, writing
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.array_api.views import reshape, restrided
from opwire.prims import dtypes
from opwire.prims.core import require_dtype, require_rank, require_shape
from opwire.prims.dtypes import DType
from opwire.prims.layout import Shape, Spec
from opwire.prims.window import window_positions
from opwire.wire.pieces import Array

IM2COL_DTYPES = dtypes.HALF | {dtypes.float32}
ADDR_DTYPES = dtypes.FLOATING | dtypes.SIGNED | {dtypes.uint8, dtypes.bool_}


class Plan(NamedTuple):
    shape: Shape
    # From the input tensors to the elements of `shape`, which may have a first axis of 1 added.
    compute: Callable[..., Tensor]

    def write(self, out: Tensor, *inputs: Tensor) -> None:
        with writing(out):
            result = cast(self.compute(*inputs), out.dtype)
            # The target is reshaped, not the result, so that the engine can write it directly.
            copy_into([reshape(out, result.shape, copy=False)], [result])


def _pair(name: str, value: Any, least: int) -> Shape:
    pair = int_array_value(name, value)
    if len(pair) != 2 or min(pair) < least:
        raise ValueError(f"{name} is {list(pair)}; expected 2 integers, each {least} or more")
    return pair


def plan_im2col(x: Spec, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Plan:
    require_dtype("self", x, IM2COL_DTYPES)
    require_rank("self", x, 3, 4)
    if 0 in x.shape[-3:]:
        raise ValueError(f"self has shape {x.shape}; expected C, H and W of 1 or more")
    geometry: dict[str, Any] = {
        "window": _pair("kernelSize", kernel_size, 1),
        "dilation": _pair("dilation", dilation, 1),
        "padding": tuple((amount, amount) for amount in _pair("padding", padding, 0)),
        "stride": _pair("stride", stride, 1),
    }
    positions = math.prod(window_positions(x.shape[-2:], **geometry))
    shape = (*x.shape[:-3], x.shape[-3] * math.prod(geometry["window"]), positions)
    return Plan(shape, lambda x: bind(prims.im2col, x if x.ndim == 4 else x[None], **geometry))


def _promoted(first: DType, second: DType) -> DType:
    """PyTorch's promotion: unlike NumPy's, no integer widens a float."""
    floats = dtypes.FLOATING & {first, second}
    return next(iter(floats)) if len(floats) == 1 else dtypes.promote_types(first, second)


def _factor(name: str, value: Any, dtype: DType) -> Array:
    """A scalar argument, checked against the compute type. Null means 1."""
    number = scalar_value(name, 1 if value is None else value)
    require_dtype(name, Spec(number.dtype, ()), ADDR_DTYPES)
    if number.dtype == dtypes.bool_ and dtype is not dtypes.bool_:
        raise TypeError(f"{name} is a bool and the tensors promote to {dtype}; expected a number")
    if number.dtype in dtypes.FLOATING and dtype not in dtypes.FLOATING:
        raise TypeError(f"{name} is {number.dtype} and no tensor is floating; expected an integer")
    return number


def plan_addr(
    base: Spec, vec1: Spec, vec2: Spec, beta: Any, alpha: Any, *, in_place: bool = False
) -> Plan:
    base_name = "selfRef" if in_place else "self"
    for name, x in ((base_name, base), ("vec1", vec1), ("vec2", vec2)):
        require_dtype(name, x, ADDR_DTYPES)
    dtype = reduce(_promoted, (base.dtype, vec1.dtype, vec2.dtype))
    numbers = _factor("beta", beta, dtype), _factor("alpha", alpha, dtype)
    require_rank("vec1", vec1, 1, 1)
    require_rank("vec2", vec2, 1, 1)
    require_rank(base_name, base, 2 if in_place else 0, 2)
    shape = (*vec1.shape, *vec2.shape)
    if in_place:
        require_shape(base_name, base, shape)
    elif any(
        n not in (1, wanted) for n, wanted in zip(base.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"self has shape {base.shape}; expected one that broadcasts to {shape}")
    # With a beta of zero, not even a NaN in the base reaches the result.
    uses_base = bool(numbers[0])
    with np.errstate(over="ignore"):
        beta, alpha = (constant(number.astype(dtype), None) for number in numbers)

    def compute(base: Tensor, vec1: Tensor, vec2: Tensor) -> Tensor:
        column = cast(vec1, dtype)
        column = restrided(column, (*column.shape, 1), (*column.strides, 1))
        added = (cast(base, dtype), beta) if uses_base else ()
        return bind(prims.addr, column, cast(vec2, dtype), alpha, *added)

    return Plan(shape, compute)
