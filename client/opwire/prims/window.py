"""Primitives that slide a window over the spatial axes of an (N, C, spatial...) tensor.

Output position q and tap t read input position q·stride + t·dilation - padding before.
"""

import math
from typing import Any, TypeAlias

from opwire.prims import dtypes
from opwire.prims.core import (
    Kind,
    primitive,
    require_dtype,
    require_rank,
    require_same_dtype,
    require_shape,
)
from opwire.prims.layout import Layout, Shape, Spec, check_shape
from opwire.prims.resampling import _resampled
from opwire.prims.work import PER_ELEMENT, PER_STEP, PER_TURN, one_pass

# (before, after) for each spatial axis.
Padding: TypeAlias = tuple[tuple[int, int], ...]


def window_positions(
    extents: Shape, window: Shape, stride: Shape, padding: Padding, dilation: Shape
) -> Shape:
    """How many places the window fits along each spatial axis."""
    for name, values in (("kernel size", window), ("stride", stride), ("dilation", dilation)):
        if len(values) != len(extents) or not all(1 <= value < 2**31 for value in values):
            raise ValueError(f"{name} is {values}; expected {len(extents)} positive integers")
    if len(padding) != len(extents) or any(min(pair) < 0 for pair in padding):
        raise ValueError(f"padding is {padding}; expected {len(extents)} pairs, none negative")
    padded = tuple(extent + sum(pair) for extent, pair in zip(extents, padding, strict=True))
    check_shape(padded)
    spans = tuple((taps - 1) * gap + 1 for taps, gap in zip(window, dilation, strict=True))
    if any(span > extent for span, extent in zip(spans, padded, strict=True)):
        raise ValueError(f"the kernel spans {spans}; expected at most the padded input, {padded}")
    return tuple(
        (extent - span) // step + 1
        for extent, span, step in zip(padded, spans, stride, strict=True)
    )


def conv_work(positions: Layout, weight: Layout) -> int:
    return positions.size * math.prod(weight.shape[1:])


def _pool_work(*_: Layout, out: Layout, window: Shape, **__: Any) -> int:
    return math.prod(window) * (PER_ELEMENT * out.size + PER_STEP)


@primitive(
    kind=Kind.PRODUCT,
    work=lambda x, weight, *_, out, **__: conv_work(out, weight),
    fuses=True,
    memory_format="any",
)
def conv(
    x: Spec,
    weight: Spec,
    bias: Spec | None = None,
    *,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    groups: int,
) -> Spec:
    """Cross-correlation of `x`, padded with zeros, with an (O, C / groups, kernel...) weight."""
    require_dtype("x", x, dtypes.FLOATING)
    require_same_dtype(x=x, weight=weight, bias=bias)
    require_rank("x", x, 3, 5)
    require_rank("weight", weight, x.ndim, x.ndim)
    batch, channels = x.shape[:2]
    filters, depth = weight.shape[:2]
    if groups < 1 or channels % groups or filters % groups:
        raise ValueError(
            f"groups is {groups}; expected a divisor of the {channels} input channels "
            f"and the {filters} output channels"
        )
    if depth * groups != channels:
        raise ValueError(
            f"weight has shape {weight.shape} and x has {channels} channels; "
            f"expected weight.shape[1] to be {channels // groups}"
        )
    if bias is not None:
        require_shape("bias", bias, (filters,))
    positions = window_positions(x.shape[2:], weight.shape[2:], stride, padding, dilation)
    return Spec(x.dtype, (batch, filters, *positions))


def _pooled(x: Spec, window: Shape, stride: Shape, padding: Padding, dilation: Shape) -> Spec:
    require_rank("x", x, 3, 5)
    positions = window_positions(x.shape[2:], window, stride, padding, dilation)
    return Spec(x.dtype, (*x.shape[:2], *positions))


@primitive(work=_pool_work, memory_format="same")
def max_pool(x: Spec, *, window: Shape, stride: Shape, padding: Padding, dilation: Shape) -> Spec:
    """The largest element in each window. Padding never wins, and NaN always does."""
    require_dtype("x", x, dtypes.REAL)
    return _pooled(x, window, stride, padding, dilation)


@primitive(work=_pool_work, memory_format="same")
def avg_pool(
    x: Spec, *, window: Shape, stride: Shape, padding: Padding, dilation: Shape, counted: Padding
) -> Spec:
    """Each window's sum over its number of taps that lie in `x` or in the `counted` padding."""
    require_dtype("x", x, dtypes.FLOATING)
    if len(counted) != len(padding) or any(not 0 <= n < 2**48 for pair in counted for n in pair):
        raise ValueError(f"counted is {counted}; expected {len(padding)} pairs, none negative")
    return _pooled(x, window, stride, padding, dilation)


@primitive(work=lambda x, *, out, **_: PER_ELEMENT * math.prod(map(max, x.shape, out.shape)))
def adaptive_argmax(x: Spec, *, extents: Shape) -> Spec:
    """The row-major place in its channel of each window's first largest element, or first NaN.

    Along an axis of I inputs, window o of O runs from floor(o · I / O) up to ceil((o + 1) · I / O).
    """
    require_dtype("x", x, dtypes.REAL)
    return Spec(dtypes.int64, _resampled(x, extents, (0.0,) * (x.ndim - 2)).shape)


# The rest serve derivatives. `y` is shaped as the forward result is, and `extents` are the spatial
# extents of the forward input, which the stride may have rounded away.


def _unwindowed(y: Spec, channels: int, extents: Shape) -> Spec:
    require_rank("y", y, 3, 5)
    check_shape(extents)
    return Spec(y.dtype, (y.shape[0], channels, *extents))


@primitive(kind=Kind.PRODUCT, work=lambda y, weight, *_, **__: conv_work(y, weight), fuses=True)
def conv_transpose(
    y: Spec,
    weight: Spec,
    bias: Spec | None = None,
    *,
    extents: Shape,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    groups: int,
) -> Spec:
    """The transpose of `conv` in `x`, plus a bias for each channel of the result."""
    require_same_dtype(y=y, weight=weight, bias=bias)
    require_rank("weight", weight, 3, 5)
    x = _unwindowed(y, weight.shape[1] * groups, extents)
    forward = conv.rule(x, weight, stride=stride, padding=padding, dilation=dilation, groups=groups)
    _require_result(y, forward)
    if bias is not None:
        require_shape("bias", bias, x.shape[1:2])
    return x


@primitive(kind=Kind.PRODUCT, work=lambda x, y, *, out, **_: conv_work(y, out))
def conv_weight_gradient(
    x: Spec,
    y: Spec,
    *,
    window: Shape,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    groups: int,
) -> Spec:
    """The transpose of `conv` in a weight whose kernel has the extents `window`."""
    require_rank("x", x, 3, 5)
    require_rank("y", y, 3, 5)
    weight = Spec(x.dtype, (y.shape[1], x.shape[1] // max(groups, 1), *window))
    forward = conv.rule(x, weight, stride=stride, padding=padding, dilation=dilation, groups=groups)
    _require_result(y, forward)
    return weight


@primitive(work=lambda y, *, window, **_: _pool_work(out=y, window=window))
def avg_pool_transpose(
    y: Spec,
    *,
    extents: Shape,
    window: Shape,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    counted: Padding,
) -> Spec:
    """The transpose of `avg_pool`."""
    require_rank("y", y, 3, 5)
    x = _unwindowed(y, y.shape[1], extents)
    forward = avg_pool.rule(
        x, window=window, stride=stride, padding=padding, dilation=dilation, counted=counted
    )
    _require_result(y, forward)
    return x


@primitive(work=_pool_work)
def max_pool_gather(
    x: Spec, values: Spec, *, window: Shape, stride: Shape, padding: Padding, dilation: Shape
) -> Spec:
    """For each window, the element of `values` at the first largest tap of `x`, or its first NaN.

    A window that holds only padding gives zero.
    """
    require_dtype("x", x, dtypes.REAL)
    require_dtype("values", values, dtypes.REAL)
    require_shape("values", values, x.shape)
    return _pooled(values, window, stride, padding, dilation)


@primitive(work=lambda x, y, *, window, **_: _pool_work(out=y, window=window))
def max_pool_scatter(
    x: Spec, y: Spec, *, window: Shape, stride: Shape, padding: Padding, dilation: Shape
) -> Spec:
    """The transpose of `max_pool_gather`: each element of `y` is added at the tap that won."""
    require_dtype("x", x, dtypes.REAL)
    require_dtype("y", y, dtypes.FLOATING)
    require_shape("y", y, _pooled(x, window, stride, padding, dilation).shape)
    return Spec(y.dtype, x.shape)


def _require_result(y: Spec, forward: Spec | tuple[Spec, ...]) -> None:
    assert isinstance(forward, Spec)
    require_same_dtype(x=forward, y=y)
    require_shape("y", y, forward.shape)


@primitive(work=one_pass, in_place=[()])
def im2col(x: Spec, *, window: Shape, stride: Shape, padding: Padding, dilation: Shape) -> Spec:
    """(N, C, spatial...) as (N, C·taps, positions): a column for each window, padded with zeros."""
    require_rank("x", x, 3, 5)
    positions = window_positions(x.shape[2:], window, stride, padding, dilation)
    return Spec(x.dtype, (x.shape[0], x.shape[1] * math.prod(window), math.prod(positions)))


@primitive(work=lambda columns, *, window, **_: PER_TURN * math.prod(window))
def col2im(
    columns: Spec,
    *,
    extents: Shape,
    window: Shape,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
) -> Spec:
    """The transpose of `im2col`: the columns summed into an (N, C, extents...) tensor."""
    require_dtype("columns", columns, dtypes.NUMERIC)
    require_rank("columns", columns, 3, 3)
    if not 1 <= len(extents) <= 3 or min(extents) < 0:
        raise ValueError(f"extents is {extents}; expected 1 to 3 integers, none negative")
    positions = window_positions(extents, window, stride, padding, dilation)
    batch, taps = columns.shape[0], math.prod(window)
    channels = -(-columns.shape[1] // taps)
    require_shape("columns", columns, (batch, channels * taps, math.prod(positions)))
    return Spec(columns.dtype, (batch, channels, *extents))
