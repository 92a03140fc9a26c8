"""Softmax and the normalisation layers, forward and backward."""

import math
from functools import partial
from typing import Any

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, scalar
from opwire.array_api.tensor import Tensor
from opwire.nn.standardizing import gradients, normalized, update_running
from opwire.prims import dtypes
from opwire.prims.core import require_shape
from opwire.prims.layout import Shape, memory_order
from opwire.torch.aten.gradients import shortcut
from opwire.torch.aten.operands import lanes, number, reshaped, widened
from opwire.torch.aten.table import lowering
from opwire.torch.tensors import dtype_of


def _softmax(x: Tensor, dim: int, half_to_float: bool = False, *, log: bool) -> Tensor:
    values, axis = lanes(widened(x) if half_to_float else x, dim)
    result = bind(prims.softmax, values, axis=axis, log=log)
    return result if x.ndim else result.reshape(())


@lowering("_safe_softmax", direct=True)
def _safe_softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """Zeros where a whole row is masked out."""
    values, axis = lanes(x if dtype is None else number(x, dtype_of(dtype)), dim)
    weights = _softmax(values, axis, log=False)
    if values.size:
        weights = xp.where(xp.max(values, axis, keepdims=True) == -math.inf, 0, weights)
    return reshaped(weights, x.shape)


def _softmax_backward(grad: Tensor, y: Tensor, dim: int, dtype: Any, *, form: str) -> Tensor:
    values, axis = lanes(y, dim)
    result = bind(prims.softmax_jacobian, lanes(grad, dim)[0], values, axis=axis, form=form)
    return cast(result, dtype_of(dtype)).reshape(y.shape)


lowering("_softmax", direct=True)(partial(_softmax, log=False))
lowering("_log_softmax", direct=True)(partial(_softmax, log=True))
lowering("_softmax_backward_data", direct=True)(partial(_softmax_backward, form="plain"))
lowering("_log_softmax_backward_data", direct=True)(
    partial(_softmax_backward, form="log_transposed")
)


def _parameter(value: Tensor | None, x: Tensor, placed: Shape) -> Any:
    """A parameter as the primitives take it: wide, and `placed` to broadcast."""
    if value is None:
        return None
    wide = dtypes.accumulator(x.dtype)
    if value.layout.dtype is not wide:
        if value.dtype is not x.dtype:
            raise TypeError(f"a parameter is {value.dtype}; expected {x.dtype}, as the input")
        value = cast(value, wide)
    return value if value.layout.shape == placed else reshaped(value, placed)


def _normalized(
    x: Tensor, weight: Any, bias: Any, placed: Shape, axes: Shape, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, the mean, the reciprocal of the deviation, and the variance."""
    affine = _parameter(weight, x, placed), _parameter(bias, x, placed)
    y, mean, variance = normalized(x, *affine, axes=axes, eps=eps)
    rstd = bind(prims.rsqrt, bind(prims.add, variance, scalar(eps, variance.dtype)))
    return y, mean, rstd, variance


def _gradients(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    placed: Shape,
    axes: Shape | None,
    wanted: Any,
) -> tuple[Any, ...]:
    """Those of the input, the weight and the bias. With no `axes` the statistics were given."""
    mean, scale = widened(mean), _parameter(weight, x, placed)
    variance = xp.reciprocal(xp.square(widened(rstd)))  # with epsilon already in it
    padded = (1,) * (x.ndim - len(placed)) + placed
    shared = tuple(axis for axis, n in enumerate(padded) if n == 1)
    needed = wanted[0] and axes is not None, wanted[1] or wanted[2]
    of_x, *sums = gradients([grad, x, mean, variance], scale, axes, shared, 0.0, needed)
    if wanted[0] and axes is None:
        of_x = cast(grad * (rstd if scale is None else scale * rstd), x.dtype)
    shape = (math.prod(placed),) if weight is None else weight.shape
    pairs = zip(sums, wanted[1:], strict=True)
    return of_x, *(reshaped(total, shape) if is_wanted else None for total, is_wanted in pairs)


def _trailing(x: Tensor, shape: Shape, weight: Any = None, bias: Any = None) -> Shape:
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            require_shape(name, parameter.layout.spec, shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"normalized_shape is {shape}; expected the last extents of {x.shape}")
    return tuple(range(x.ndim - len(shape), x.ndim))


@lowering("native_layer_norm")
def _layer_norm(x: Tensor, shape: Shape, weight: Any, bias: Any, eps: float) -> Any:
    return _normalized(x, weight, bias, shape, _trailing(x, shape, weight, bias), eps)[:3]


@shortcut("layer_norm")
def _layer_norm_alone(
    x: Tensor, shape: Shape, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    axes = _trailing(x, shape, weight, bias)
    affine = _parameter(weight, x, shape), _parameter(bias, x, shape)
    return normalized(x, *affine, axes=axes, eps=eps)[0]


@shortcut("rms_norm")
def _rms_norm_alone(x: Tensor, shape: Shape, weight: Any = None, eps: Any = None) -> Tensor | None:
    is_plain = x.dtype in dtypes.FLOATING and x.layout.contiguous and x.size
    if not is_plain or (weight is not None and weight.dtype is not x.dtype):
        return None
    axes = _trailing(x, shape, weight)
    eps = xp.finfo(dtypes.accumulator(x.dtype)).eps if eps is None else eps
    return normalized(x, _parameter(weight, x, shape), None, axes=axes, eps=eps, center=False)[0]


@lowering("native_layer_norm_backward")
def _layer_norm_backward(
    grad: Tensor, x: Tensor, shape: Shape, mean: Any, rstd: Any, weight: Any, _: Any, wanted: Any
) -> Any:
    of_x, *rest = _gradients(grad, x, mean, rstd, weight, shape, _trailing(x, shape), wanted)
    return of_x, *(None if total is None else reshaped(total, shape) for total in rest)


@lowering("native_group_norm")
def _group_norm(
    x: Tensor, weight: Any, bias: Any, n: int, channels: int, area: int, groups: int, eps: float
) -> Any:
    placed = (groups, channels // groups, 1)
    grouped = x.reshape(n, *placed[:2], area)
    y, mean, rstd, _ = _normalized(grouped, weight, bias, placed, (2, 3), eps)
    return y.reshape(x.shape), mean.reshape(n, groups), rstd.reshape(n, groups)


@lowering("native_group_norm_backward")
def _group_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Any, *rest: Any
) -> Any:
    n, channels, area, groups, wanted = rest
    placed = (groups, channels // groups, 1)
    grad, grouped = (t.reshape(n, *placed[:2], area) for t in (grad, x))
    mean, rstd = (t.reshape(n, groups, 1, 1) for t in (mean, rstd))
    of_x, *others = _gradients(grad, grouped, mean, rstd, weight, placed, (2, 3), wanted)
    return None if of_x is None else of_x.reshape(x.shape), *others


def _by_channel(x: Tensor) -> tuple[Shape, Shape]:
    """The shape of a parameter with a value for each channel, and the other axes."""
    return (x.shape[1], *[1] * (x.ndim - 2)), (0, *range(2, x.ndim))


def _standardized(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, eps: float
) -> Tensor:
    if mean is None or variance is None:
        raise ValueError("a running statistic is None; expected both outside training")
    placed = _by_channel(x)[0]
    given = _parameter(mean, x, placed), _parameter(variance, x, placed)
    affine = _parameter(weight, x, placed), _parameter(bias, x, placed)
    return normalized(x, *affine, given, eps=eps, order=memory_order(x.layout))[0]


@shortcut("batch_norm")
def _batch_norm_alone(x: Tensor, *rest: Any) -> Tensor | None:
    *parameters, training, _, eps, _ = rest
    return None if training or not x.size or x.ndim < 2 else _standardized(x, *parameters, eps=eps)  # type: ignore[misc]


@lowering("native_batch_norm _native_batch_norm_legit")
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    if not training:
        y = _standardized(x, weight, bias, running_mean, running_var, eps)
        return y, *[xp.broadcast_to(scalar(0, dtypes.accumulator(x.dtype)), (0,))] * 2
    placed, axes = _by_channel(x)
    y, *statistics = _normalized(x, weight, bias, placed, axes, eps)
    mean, rstd, variance = (reshaped(t, placed[:1]) for t in statistics)
    count = math.prod(x.shape[axis] for axis in axes)
    update_running((running_mean, running_var), (mean, variance), count, momentum)
    return y, mean, rstd


@lowering("native_batch_norm_backward")
def _batch_norm_backward(grad: Tensor, x: Tensor, weight: Any, *rest: Any) -> Any:
    running_mean, running_var, mean, rstd, training, eps, wanted = rest
    placed, axes = _by_channel(x)
    if not training:
        mean, rstd = running_mean, xp.rsqrt(widened(running_var) + eps)
    mean, rstd = reshaped(mean, placed), reshaped(rstd, placed)
    return _gradients(grad, x, mean, rstd, weight, placed, axes if training else None, wanted)
