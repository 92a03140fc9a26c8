"""Primitives that lay a sliding window's contents out as columns, and add them back."""

import math

from opwire.prims import dtypes
from opwire.prims.core import primitive, require_dtype, require_rank, require_shape
from opwire.prims.layout import Shape, Spec
from opwire.prims.window import Padding, window_positions
from opwire.prims.work import PER_TURN, one_pass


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
