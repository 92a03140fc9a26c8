"""Normalisation. The result has the dtype of `x`, whatever the parameters' is."""

import math

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import integer, integers, wrap_axis
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.ordering import following, following_channels
from opwire.array_api.promotion import cast, floating, tensor
from opwire.array_api.tensor import Tensor
from opwire.linalg.norms import vector_norm
from opwire.nn.geometry import PerAxis
from opwire.nn.precision import widened
from opwire.nn.standardizing import normalized, update_running
from opwire.prims import dtypes
from opwire.prims.core import require_dtype, require_rank, require_shape
from opwire.prims.layout import Shape

__all__ = [
    "batch_norm",
    "cosine_similarity",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "normalize",
    "rms_norm",
]


def _parameter(name: str, value: Tensor, x: Tensor, shape: Shape, placed: Shape) -> Tensor:
    """A parameter of `shape` as the primitives take it: wide, and `placed` to broadcast."""
    value = tensor(value, x)
    require_shape(name, value.layout.spec, shape)
    require_dtype(name, value.layout.spec, dtypes.REAL)
    return cast(value, dtypes.accumulator(x.dtype)).reshape(placed)


def _affine(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Shape, placed: Shape
) -> tuple[Tensor | None, Tensor | None]:
    return (
        None if weight is None else _parameter("weight", weight, x, shape, placed),
        None if bias is None else _parameter("bias", bias, x, shape, placed),
    )


def _over_trailing_axes(
    x: Tensor, shape: PerAxis, weight: Tensor | None, bias: Tensor | None, eps: float, center: bool
) -> Tensor:
    trailing = integers("normalized_shape", shape)
    if not trailing or x.shape[-len(trailing) :] != trailing:
        raise ValueError(f"normalized_shape is {shape}; expected the last extents of {x.shape}")
    axes = tuple(range(x.ndim - len(trailing), x.ndim))
    affine = _affine(x, weight, bias, trailing, trailing)
    return normalized(x, *affine, axes=axes, eps=eps, center=center)[0]


@api("nn")
def layer_norm(
    x: Tensor,
    normalized_shape: PerAxis,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Standardize over the trailing axes that `normalized_shape` covers, then scale and shift."""
    return _over_trailing_axes(floating(x), normalized_shape, weight, bias, eps, center=True)


@api("nn")
def rms_norm(
    x: Tensor, normalized_shape: PerAxis, weight: Tensor | None = None, eps: float = 1e-6
) -> Tensor:
    """Divide by the root mean square over the trailing axes, then scale."""
    return _over_trailing_axes(floating(x), normalized_shape, weight, None, eps, center=False)


@api("nn")
def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Standardize each group of channels in each sample, then scale and shift each channel."""
    x, groups = floating(x), integer("num_groups", num_groups)
    require_rank("x", x.layout.spec, 2)
    batch, channels, *spatial = x.shape
    if groups < 1 or channels % groups:
        raise ValueError(f"num_groups is {groups}; expected a divisor of the {channels} channels")
    grouped = x.reshape(batch, groups, channels // groups, *spatial)
    affine = _affine(
        x, weight, bias, (channels,), (groups, channels // groups, *[1] * len(spatial))
    )
    order = following(grouped) if following_channels(x) else {}
    axes = tuple(range(2, grouped.ndim))
    return normalized(grouped, *affine, axes=axes, eps=eps, **order)[0].reshape(x.shape)


def _by_channel(
    x: Tensor,
    axes: Shape | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """Standardize by the statistics over `axes`, or with None by the running ones."""
    shape, placed = x.shape[1:2], (x.shape[1], *[1] * (x.ndim - 2))
    affine = _affine(x, weight, bias, shape, placed)
    given = {"running_mean": running_mean, "running_var": running_var}
    running = {name: value for name, value in given.items() if value is not None}
    statistics = [_parameter(name, value, x, shape, placed) for name, value in running.items()]
    if len(running) == 1 or not (running or axes):
        raise ValueError(
            "running_mean or running_var is None; expected both, or neither in training"
        )
    if axes is None:
        return normalized(x, *affine, statistics, eps=eps, **following(x))[0]

    count = math.prod(x.shape[axis] for axis in axes)
    if count < 2:
        raise ValueError(f"x has shape {x.shape}; expected more than one value for each channel")
    result, *seen = normalized(x, *affine, axes=axes, eps=eps, **following(x))
    if targets := list(running.values()):
        if not all(isinstance(target, Tensor) for target in targets):
            raise TypeError("the running statistics are updated in place; expected tensors")
        seen = [xp.mean(bind(prims.frozen, each), 0).reshape(shape) for each in seen]
        update_running(targets, seen, count, float(momentum))
    return result


@api("nn")
def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardize each channel of (N, C, ...), then scale and shift it.

    With `training` the batch's own statistics are used, and the running ones, if given, move
    towards them in place.
    """
    x = floating(x)
    require_rank("x", x.layout.spec, 2)
    axes = (0, *range(2, x.ndim)) if training else None
    return _by_channel(x, axes, running_mean, running_var, weight, bias, momentum, eps)


@api("nn")
def instance_norm(
    x: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """As `batch_norm`, but with `use_input_stats` each sample has statistics of its own."""
    x = floating(x)
    require_rank("x", x.layout.spec, 3)
    axes = tuple(range(2, x.ndim)) if use_input_stats else None
    return _by_channel(x, axes, running_mean, running_var, weight, bias, momentum, eps)


@api("nn")
def normalize(
    x: Tensor, p: float = 2.0, axis: PerAxis = 1, eps: float = 1e-12, *, dim: PerAxis | None = None
) -> Tensor:
    """x over its p-norm along `axis`, or over `eps` if that is larger."""
    if not p > 0:
        raise ValueError(f"p is {p}; expected a positive number, or infinity")
    dtype, (x,) = widened(x)
    norm = vector_norm(x, axis=axis if dim is None else dim, keepdims=True, ord=p)
    return cast(x / xp.maximum(norm, float(eps)), dtype)


@api("nn")
def cosine_similarity(
    x1: Tensor, x2: Tensor, axis: int = 1, eps: float = 1e-8, *, dim: int | None = None
) -> Tensor:
    """The cosine of the angle between the vectors along `axis`. The operands broadcast."""
    dtype, operands = widened(x1, x2)
    shape = xp.broadcast_shapes(*(x.shape for x in operands))
    axis = wrap_axis(axis if dim is None else dim, shape) - len(shape)
    # Only along `axis` does broadcasting change a norm.
    lane = (shape[axis], *[1] * (-axis - 1))
    first, second = (
        normalize(xp.broadcast_to(x, xp.broadcast_shapes(x.shape, lane)), 2, axis, eps)
        for x in operands
    )
    return cast(xp.sum(first * second, axis), dtype)
