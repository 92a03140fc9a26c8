"""Functions that make tensors, convert them or describe them."""

import math
from typing import Any

import numpy as np

import opwire.array_api as xp
from opwire import transforms
from opwire.array_api import promotion
from opwire.array_api.arguments import at_least, wrap_axis
from opwire.array_api.tensor import Tensor
from opwire.mindspore.functions.promotion import as_type, python_number, single
from opwire.mindspore.functions.registry import Integers, Ints, Operand, operator
from opwire.prims.core import require_same_dtype, require_shape
from opwire.prims.dtypes import FLOATING, DType, float32, int32, int64
from opwire.prims.layout import Shape


def _default_dtype(values: Any, whole: DType) -> DType:
    """That of the first tensor; for Python numbers, float32 unless all are integers."""
    for value in values:
        if isinstance(value, Tensor):
            return value.dtype
    return whole if all(isinstance(python_number("value", x), int) for x in values) else float32


@operator()
def eye(n: int, m: int | None = None, t: DType | None = None) -> Tensor:
    """An n × m matrix of dtype `t` with ones on its diagonal."""
    return xp.eye(n, m, dtype=float32 if t is None else t)


@operator()
def fill(type: DType, shape: Ints, value: Operand) -> Tensor:
    """A tensor with `value`, cast to `type`, everywhere."""
    return xp.broadcast_to(single("value", value, type), shape).copy()


@operator()
def full(size: Ints, fill_value: Operand, *, dtype: DType | None = None) -> Tensor:
    """A tensor with `fill_value` everywhere."""
    return fill(_default_dtype([fill_value], int64) if dtype is None else dtype, size, fill_value)


@operator()
def ones(shape: Ints, type: DType | None = None) -> Tensor:
    """A tensor of ones, float32 by default."""
    return xp.ones(shape, float32 if type is None else type)


@operator()
def zeros(size: Ints, dtype: DType | None = None) -> Tensor:
    """A tensor of zeros, float32 by default."""
    return xp.zeros(size, float32 if dtype is None else dtype)


@operator()
def ones_like(input_x: Tensor, *, dtype: DType | None = None) -> Tensor:
    """Ones in the shape of `input_x`."""
    return xp.ones_like(input_x, dtype)


@operator()
def zeros_like(input_x: Tensor, *, dtype: DType | None = None) -> Tensor:
    """Zeros in the shape of `input_x`."""
    return xp.zeros_like(input_x, dtype)


@operator()
def linspace(start: Operand, stop: Operand, num: int) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`, both included."""
    dtype = _default_dtype([start, stop], float32)
    if dtype not in FLOATING:
        raise TypeError(f"start and stop are {dtype}; expected a floating-point dtype")
    first, last = single("start", start, dtype), single("stop", stop, dtype)
    device = first.buffer.context or last.buffer.context
    along = xp.linspace(0, 1, at_least(1, "num", num), device=device)
    return promotion.cast(first * (1 - along) + last * along, dtype)


@operator()
def range_(start: Operand, limit: Operand, delta: Operand) -> Tensor:
    """Values from `start` up to but excluding `limit`, `delta` apart. Waits for the three."""
    return arange(start, limit, delta, dtype=_default_dtype([start, limit, delta], int32))


@operator()
def arange(
    start: Operand = 0, end: Operand | None = None, step: Operand = 1, *, dtype: DType | None = None
) -> Tensor:
    """Values from `start` up to but excluding `end`, or from zero up to `start`."""
    bounds = [0, start, step] if end is None else [start, end, step]
    numbers = [x.item() if isinstance(x, Tensor) else python_number("a bound", x) for x in bounds]
    if not numbers[2]:
        raise ValueError("the step is 0; expected any other number")
    device = next((x.device for x in bounds if isinstance(x, Tensor)), None)
    dtype = _default_dtype(numbers, int64) if dtype is None else dtype
    first, limit, delta = numbers
    if dtype is float32 and device is not None and math.isfinite(limit - first):
        # Counted in float32: 0.3 / 0.1 is 3 there, but a little more once the tensors are widened.
        limit = first + (math.ceil(np.float32(limit - first) / np.float32(delta)) - 0.5) * delta
    return xp.arange(first, limit, delta, dtype, device=device)


@operator()
def one_hot(
    indices: Integers, depth: int, on_value: Operand = 1, off_value: Operand = 0, axis: int = -1
) -> Tensor:
    """`on_value` at each index along a new `axis`. An index out of range turns nothing on."""
    dtype = _default_dtype([on_value, off_value], int64)
    axis = wrap_axis(axis, indices.shape, added=1)
    classes = xp.arange(at_least(0, "depth", depth), device=indices.device)
    hot = xp.expand_dims(indices, axis) == classes.reshape(depth, *[1] * (indices.ndim - axis))
    return xp.where(hot, single("on_value", on_value, dtype), single("off_value", off_value, dtype))


@operator()
def sequence_mask(lengths: Integers, maxlen: int | None = None) -> Tensor:
    """Along a new last axis, true before each length. Waits for the longest if `maxlen` is None."""
    count = max(int(xp.max(lengths)), 0) if maxlen is None else at_least(0, "maxlen", maxlen)
    return xp.arange(count, device=lengths.device) < lengths[..., None]


@operator()
def cast(input_x: Operand, dtype: DType) -> Tensor:
    """A tensor or a Python number in `dtype`. Floats truncate and integers wrap."""
    return as_type("input_x", input_x, dtype)


@operator()
def scalar_to_tensor(input_x: float, dtype: DType = float32) -> Tensor:
    """A Python number as a tensor of shape ()."""
    return cast(input_x, dtype)


@operator()
def scalar_to_array(input_x: float) -> Tensor:
    """An int as an int32 tensor of shape (), or a float as a float32 one."""
    return tuple_to_array((input_x,)).reshape(())


@operator()
def tuple_to_array(input_x: tuple[float, ...]) -> Tensor:
    """Ints as an int32 vector, or floats as a float32 one."""
    kinds = set(map(type, input_x)) if isinstance(input_x, tuple | list) else set()
    if kinds not in ({int}, {float}):
        raise TypeError(f"input_x is {input_x!r}; expected only ints or only floats")
    return xp.asarray(input_x, int32 if int in kinds else float32)


@operator()
def scalar_cast(input_x: float, input_y: DType) -> Any:
    """A Python number as the kind of number that the dtype `input_y` holds."""
    return type(input_y.type(0).item())(input_x)


@operator()
def shape(input_x: Tensor) -> Shape:
    """The extents, as a tuple."""
    return input_x.shape


@operator()
def rank(input_x: Tensor) -> int:
    """The number of axes."""
    return input_x.ndim


@operator()
def size(input_x: Tensor) -> int:
    """The number of elements."""
    return input_x.size


@operator()
def dtype(x: Tensor) -> DType:
    """The type of the elements."""
    return x.dtype


@operator()
def same_type_shape(input_x: Tensor, input_y: Tensor) -> Tensor:
    """`input_x`, after checking that `input_y` has its dtype and shape."""
    require_same_dtype(input_x=input_x.layout.spec, input_y=input_y.layout.spec)
    require_shape("input_y", input_y.layout.spec, input_x.shape)
    return input_x


@operator()
def stop_gradient(x: Any) -> Any:
    """The value of `x`, through which no gradient flows."""
    return transforms.stop_gradient(x)


@operator()
def depend(value: Any, expr: Any) -> Any:
    """`value`. Calls already run in order, so `expr` needs no waiting for."""
    return value
