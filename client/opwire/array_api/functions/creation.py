"""Tensors that the engine fills, with no data sent."""

import math
from typing import Any

import numpy as np

from opwire import prims
from opwire.array_api.arguments import at_least, context_for, integer, integers
from opwire.array_api.catalog import api
from opwire.array_api.conversion import asarray
from opwire.array_api.detached import DetachedFloat
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import DEFAULT_DTYPES, cast, common_dtype, scalar, tensor
from opwire.array_api.tensor import Scalar, Tensor, TensorLike
from opwire.array_api.views import broadcast_to, diagonal
from opwire.prims import dtypes
from opwire.prims.dtypes import DType, as_dtype
from opwire.runtime.context import Context

__all__ = [
    "arange", "empty", "empty_like", "eye", "full", "full_like", "linspace", "ones", "ones_like",
    "zeros", "zeros_like",
]  # fmt: skip


def dtype_or(dtype: Any, default: DType) -> DType:
    return default if dtype is None else as_dtype(dtype)


@api()
def full(
    shape: Any, fill_value: TensorLike, dtype: Any = None, *, device: Context | None = None
) -> Tensor:
    """A tensor with `fill_value` everywhere."""
    if type(fill_value) in DEFAULT_DTYPES:
        wanted = dtype_or(dtype, DEFAULT_DTYPES[type(fill_value)])
        value = scalar(fill_value, wanted, context_for(device))  # type: ignore[arg-type]
    else:
        value = asarray(fill_value, dtype, device=device)
    return bind(prims.copy, broadcast_to(value, integers("shape", shape)))


@api()
def zeros(shape: Any, dtype: Any = None, *, device: Context | None = None) -> Tensor:
    """A tensor of zeros, float64 by default."""
    return full(shape, 0.0, dtype, device=device)


@api()
def ones(shape: Any, dtype: Any = None, *, device: Context | None = None) -> Tensor:
    """A tensor of ones, float64 by default."""
    return full(shape, 1.0, dtype, device=device)


@api()
def empty(shape: Any, dtype: Any = None, *, device: Context | None = None) -> Tensor:
    """A tensor to be written later. It holds zeros, so never another program's old values."""
    return zeros(shape, dtype, device=device)


@api()
def full_like(
    x: Tensor, /, fill_value: TensorLike, dtype: Any = None, *, device: Context | None = None
) -> Tensor:
    """`full` with the shape, dtype and device of `x`."""
    x = tensor(x)
    return full(x.shape, fill_value, dtype_or(dtype, x.dtype), device=device or x.device)


@api()
def zeros_like(x: Tensor, /, dtype: Any = None, *, device: Context | None = None) -> Tensor:
    """`zeros` with the shape, dtype and device of `x`."""
    return full_like(x, 0, dtype, device=device)


@api()
def ones_like(x: Tensor, /, dtype: Any = None, *, device: Context | None = None) -> Tensor:
    """`ones` with the shape, dtype and device of `x`."""
    return full_like(x, 1, dtype, device=device)


@api()
def empty_like(x: Tensor, /, dtype: Any = None, *, device: Context | None = None) -> Tensor:
    """`empty` with the shape, dtype and device of `x`."""
    return zeros_like(x, dtype, device=device)


def _number(name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        value = value.numpy()  # unlike item(), this refuses to drop a derivative
    number = value.item() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(number, DetachedFloat):
        return number.as_operand()
    if not isinstance(number, Scalar):
        raise TypeError(f"{name} is {value!r}; expected a number")
    return number


@api()
def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    dtype: Any = None,
    *,
    device: Context | None = None,
) -> Tensor:
    """The numbers from `start` up to but not including `stop`, `step` apart."""
    if stop is None:
        start, stop = 0, start
    start, stop, step = _number("start", start), _number("stop", stop), _number("step", step)
    if step == 0:
        raise ValueError("step is 0; expected a number other than 0")
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
        length, working = len(range(start, stop, step)), dtypes.int64
        wanted = dtype_or(dtype, working)
        if wanted in dtypes.INTEGRAL:
            if length:  # NumPy refuses ends that do not fit
                np.array([start, start + (length - 1) * step], wanted)
            # Wrapping arithmetic then reaches every one of them.
            start, step, working = start % 2**64, step % 2**64, dtypes.uint64
        elif max(abs(start), abs(stop), abs(step)) >= 2**63:
            working = dtypes.float64
    else:
        length, working = max(math.ceil((stop - start) / step), 0), dtypes.float64
        wanted = dtype_or(dtype, working)
    first = scalar(start, working, context_for(device))
    return bind(prims.arange, first, scalar(step, working), length=length, dtype=wanted)


@api()
def linspace(
    start: complex,
    stop: complex,
    /,
    num: int = 50,
    *,
    dtype: Any = None,
    device: Context | None = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`."""
    start, stop, num = _number("start", start), _number("stop", stop), at_least(0, "num", num)
    working = common_dtype([dtypes.float64], [type(start), type(stop)])
    intervals = max(num - bool(endpoint), 1)
    step = scalar(stop / intervals - start / intervals, working)
    first = scalar(start, working, context_for(device))
    wanted = dtype_or(dtype, working)
    is_real = {working, wanted} <= dtypes.FLOATING
    values = bind(prims.arange, first, step, length=num, dtype=wanted if is_real else working)
    if endpoint and num > 1:
        values[-1] = stop
    return cast(values, wanted)


@api()
def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: Any = None,
    *,
    device: Context | None = None,
) -> Tensor:
    """A matrix with ones on the diagonal that lies `k` above the main one."""
    matrix = zeros((n_rows, n_rows if n_cols is None else n_cols), dtype, device=device)
    diagonal(matrix, integer("k", k)).fill(1)
    return matrix
