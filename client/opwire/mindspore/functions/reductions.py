"""Reductions, scans and orderings. An `axis` of () means every axis."""

import math
from collections.abc import Callable
from functools import reduce

import opwire.array_api as xp
from opwire import nn, prims
from opwire.array_api.arguments import at_least, integers, wrap_axes, wrap_axis
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, scalar, wide
from opwire.array_api.tensor import Tensor
from opwire.mindspore.functions.elementwise import divide
from opwire.mindspore.functions.registry import (
    Floats,
    Integers,
    Ints,
    Numbers,
    Reals,
    Tensors,
    alias,
    operator,
    publish,
    require_ndim,
    require_tensor,
)
from opwire.prims import dtypes
from opwire.prims.core import require_shape
from opwire.prims.dtypes import DType, int32
from opwire.prims.layout import Shape


def axes_of(axis: Ints | None, x: Tensor) -> Shape:
    return wrap_axes(None if axis is None else integers("axis", axis) or None, x.shape)


def _reduction(
    name: str, allowed: frozenset[DType], compute: Callable[..., Tensor], summary: str
) -> None:
    def function(x: Tensor, axis: Ints | None = (), keep_dims: bool = False) -> Tensor:
        require_tensor("x", x, allowed)
        return compute(x, axes_of(axis, x), keepdims=keep_dims)

    publish(name, function, f"{summary} over `axis`, or over every axis by default.")


def _in_own_dtype(compute: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axes, keepdims: compute(x, axes, dtype=x.dtype, keepdims=keepdims)


def _mean(x: Tensor, axes: Shape, *, keepdims: bool) -> Tensor:
    if x.dtype in dtypes.INEXACT:
        return xp.mean(x, axes, keepdims=keepdims)
    total = xp.sum(x, axes, keepdims=keepdims)
    return cast(divide(total, scalar(math.prod(x.shape[a] for a in axes), total.dtype)), x.dtype)


_reduction("amax", dtypes.ORDERED, xp.max, "The largest element")
_reduction("amin", dtypes.ORDERED, xp.min, "The smallest element")
_reduction("mean", dtypes.NUMERIC, _mean, "The mean, truncated for integers,")
_reduction("prod", dtypes.NUMERIC, _in_own_dtype(xp.prod), "The product")
_reduction("reduce_sum", dtypes.NUMERIC, _in_own_dtype(xp.sum), "The sum, in the dtype of `x`,")
_reduction("sum", dtypes.ALL, xp.sum, "The sum, with integers widened to 64 bits,")
_reduction("all", dtypes.ALL, xp.all, "Whether every element is true")
_reduction("any", dtypes.ALL, xp.any, "Whether some element is true")
for _name, _other in (("amax", "reduce_max"), ("amin", "reduce_min"), ("mean", "reduce_mean")):
    alias(_name, _other)


@operator()
def count_nonzero(
    x: Numbers, axis: Ints | None = (), keep_dims: bool = False, dtype: DType = int32
) -> Tensor:
    """How many elements over `axis` are not zero."""
    return cast(xp.count_nonzero(x, axes_of(axis, x), keepdims=keep_dims), dtype)


@operator()
def argmin(x: Reals, axis: int | None = -1, keepdims: bool = False) -> Tensor:
    """The int32 position of the first smallest element, along the last axis by default."""
    return cast(xp.argmin(x, axis, keepdims=keepdims), int32)


@operator()
def argmax(x: Reals, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The int64 position of the first largest element, in the flattened tensor by default."""
    return xp.argmax(x, dim, keepdims=keepdim)


def _with_index(
    find: Callable[..., Tensor], x: Tensor, axis: int, keep_dims: bool
) -> tuple[Tensor, Tensor]:
    index = find(x, axis, keepdims=True)
    index, value = cast(index, int32), xp.take_along_axis(x, index, axis)
    return (index, value) if keep_dims else (xp.squeeze(index, axis), xp.squeeze(value, axis))


@operator()
def max_(x: Reals, axis: int = 0, keep_dims: bool = False) -> tuple[Tensor, Tensor]:
    """(int32 index, value) of the first largest element along one axis."""
    return _with_index(xp.argmax, x, axis, keep_dims)


@operator()
def min_(x: Reals, axis: int = 0, keep_dims: bool = False) -> tuple[Tensor, Tensor]:
    """(int32 index, value) of the first smallest element along one axis."""
    return _with_index(xp.argmin, x, axis, keep_dims)


def _running(x: Tensor, axis: int, dtype: DType, *, largest: bool) -> tuple[Tensor, Tensor]:
    index = bind(prims.running_extreme, x, axis=wrap_axis(axis, x.shape), largest=largest)
    return xp.take_along_axis(x, index, axis), cast(index, dtype)


@operator()
def cummax(x: Reals, axis: int) -> tuple[Tensor, Tensor]:
    """The running maximum, and the int64 index at which it was last seen."""
    return _running(x, axis, dtypes.int64, largest=True)


@operator()
def cummin(x: Reals, axis: int) -> tuple[Tensor, Tensor]:
    """The running minimum, and the int32 index at which it was last seen."""
    return _running(x, axis, int32, largest=False)


@operator()
def cumsum(x: Tensor, axis: int, dtype: DType | None = None) -> Tensor:
    """The running sum along `axis`, in the dtype of `x` by default."""
    require_tensor("x", x, dtypes.NUMERIC if dtype is None else dtypes.ALL)
    return xp.cumulative_sum(x, axis, dtype=x.dtype if dtype is None else dtype)


@operator()
def cumprod(x: Numbers, axis: int, dtype: DType | None = None) -> Tensor:
    """The running product along `axis`, in the dtype of `x` by default."""
    return xp.cumulative_prod(x, axis, dtype=x.dtype if dtype is None else dtype)


@operator()
def logsumexp(x: Floats, axis: Ints, keep_dims: bool = False) -> Tensor:
    """log Σ exp(x) over `axis`."""
    return xp.logsumexp(x, axes_of(axis, x), keepdims=keep_dims)


@operator()
def softmax(x: Floats, axis: int = -1) -> Tensor:
    """exp(x), scaled to sum to 1 along `axis`."""
    return nn.softmax(x, axis)


@operator()
def log_softmax(logits: Floats, axis: int = -1) -> Tensor:
    """The logarithm of the softmax along `axis`."""
    return nn.log_softmax(logits, axis)


def _power_sum(x: Tensor, p: int, axes: Shape, keepdims: bool) -> Tensor:
    x = wide(x)
    return xp.sum(xp.square(x) if p == 2 else xp.abs(x) ** int(p), axes, keepdims=keepdims)


@operator()
def norm(
    input_x: Floats, axis: Ints, p: int = 2, keep_dims: bool = False, epsilon: float = 1e-12
) -> Tensor:
    """(Σ |x|^p + epsilon)^(1/p) over `axis`. With p = 0, how many elements are not zero."""
    axes = axes_of(axis, input_x)
    if p == 0:
        return count_nonzero(input_x, axes, keep_dims, input_x.dtype)
    return cast((_power_sum(input_x, p, axes, keep_dims) + epsilon) ** (1 / p), input_x.dtype)


def _shrinking(power_sum: Tensor, p: int, limit: float) -> Tensor:
    """limit / norm where the norm is over the limit, else 1, with a finite slope at zero."""
    within = power_sum ** (1 / p) <= limit
    return xp.where(within, 1, limit * xp.where(within, 1, power_sum) ** (-1 / p))


@operator()
def renorm(input_x: Floats, p: int, dim: int, maxnorm: float) -> Tensor:
    """Scale down each slice along `dim` whose p-norm is over `maxnorm`."""
    if not maxnorm >= 0:
        raise ValueError(f"maxnorm is {maxnorm}; expected zero or more")
    dim = wrap_axis(dim, input_x.shape, name="dim")
    others = tuple(axis for axis in range(input_x.ndim) if axis != dim)
    x = wide(input_x)
    sums = _power_sum(x, at_least(1, "p", p), others, True)
    return cast(x * _shrinking(sums, p, maxnorm), input_x.dtype)


@operator()
def clip_by_global_norm(
    x: Tensor | Tensors, clip_norm: float = 1.0, use_norm: None = None
) -> Tensor | tuple[Tensor, ...]:
    """Scale all the tensors alike, so that their joint 2-norm is at most `clip_norm`."""
    if use_norm is not None or not clip_norm > 0:
        raise ValueError(
            f"clip_norm is {clip_norm} and use_norm {use_norm}; expected a positive number and None"
        )
    parts = x if isinstance(x, list | tuple) else [x]
    for part in parts:
        require_tensor("x", part, dtypes.FLOATING)
    if not parts:
        return ()
    exact = list(map(wide, parts))
    total = reduce(xp.add, (_power_sum(y, 2, axes_of((), y), False) for y in exact))
    factor = _shrinking(total, 2, clip_norm)
    clipped = tuple(cast(y * factor, part.dtype) for y, part in zip(exact, parts, strict=True))
    return clipped[0] if isinstance(x, Tensor) else clipped


@operator()
def sort(x: Reals, axis: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    """(values, int32 indices), in a stable order."""
    order = xp.argsort(x, axis, descending=descending)
    return xp.take_along_axis(x, order, axis), cast(order, int32)


@operator()
def top_k(input_x: Reals, k: int, sorted: bool = True) -> tuple[Tensor, Tensor]:
    """(values, int32 indices) of the `k` largest along the last axis, in descending order."""
    return topk(input_x, at_least(1, "k", k))


@operator()
def topk(
    x: Reals, k: int, dim: int | None = None, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    """As `top_k`, along any axis and from either end."""
    values, indices = xp.top_k(x, k, -1 if dim is None else dim, largest=largest)
    return values, cast(indices, int32)


@operator()
def intopk(x1: Floats, x2: Integers, k: int) -> Tensor:
    """For each row of scores, whether fewer than `k` beat that of its label in `x2`."""
    require_ndim("x1", x1, 2)
    require_shape("x2", x2.layout.spec, x1.shape[:1])
    labels = cast(x2, dtypes.int64)
    known = xp.clip(labels, 0, x1.shape[1] - 1)
    score = xp.take_along_axis(x1, known[:, None], 1)
    return (xp.sum(x1 > score, 1) < k) & (known == labels) & ~xp.isnan(score[:, 0])
