"""Plans convolution and its two transposes."""

import math
from typing import Any

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Shape
from opwire.prims.window import Padding, window_positions
from opwire_kernels.cuda.copying import copy, densely, lies_in
from opwire_kernels.cuda.dnn import Direction, Problem, add_convolution
from opwire_kernels.cuda.maps import evaluate
from opwire_kernels.cuda.products import product
from opwire_kernels.cuda.recipes import Recipe, View, planner
from opwire_kernels.cuda.windows import im2col

# cuDNN leaves most of a card idle on an image with so few results. cuBLAS splits the sums too.
_FEW_RESULTS = 2**19


def _inside(padded: View, extents: Shape, padding: Padding) -> View:
    for axis, (extent, (before, _)) in enumerate(zip(extents, padding, strict=True), 2):
        padded = padded.narrowed(axis, before, extent)
    return padded


def _convolve(
    recipe: Recipe,
    direction: Direction,
    x: View,
    weight: View,
    y: View,
    *,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    groups: int,
) -> None:
    """Work out one of the three from the other two, through copies that lie as cuDNN wants."""
    extents, rank = x.shape[2:], len(stride)
    written = {"Forward": y, "BackwardData": x, "BackwardFilter": weight}[direction]
    channels_last = (0, *range(2, 2 + rank), 1)
    is_last = x.dtype in dtypes.HALF and lies_in(x, channels_last) and not lies_in(x, None)
    order = channels_last if is_last else None
    # cuDNN pads both ends alike.
    even = tuple((before, before) for before, _ in padding)
    try:
        is_even = window_positions(extents, weight.shape[2:], stride, even, dilation) == y.shape[2:]
    except ValueError:
        is_even = False
    staged = [
        recipe.temporary(view.dtype, view.shape, order)
        if view is written and not lies_in(view, order)
        else densely(recipe, view, order)
        for view in ((x, weight, y) if is_even else (weight, y))
    ]
    if not is_even:
        spans = (extent + sum(pair) for extent, pair in zip(extents, padding, strict=True))
        staged.insert(0, padded := recipe.temporary(x.dtype, (*x.shape[:2], *spans), order))
        if x is not written:
            evaluate(recipe, {}, [(padded, "0")])
            copy(recipe, x, out=_inside(padded, extents, padding))
    pads = tuple(before if is_even else 0 for before, _ in padding)
    add_convolution(recipe, direction, Problem(pads, stride, dilation, groups, is_last), *staged)
    result = staged[("BackwardData", "BackwardFilter", "Forward").index(direction)]
    if written is x and not is_even:
        copy(recipe, _inside(result, extents, padding), out=x)
    elif not lies_in(written, order):
        copy(recipe, result, out=written)


def _add_bias(recipe: Recipe, out: View, biases: tuple[View, ...]) -> None:
    for bias in biases:
        per_channel = bias.reshaped(*bias.shape, *[1] * (len(out.shape) - 2))
        evaluate(recipe, {"x": out, "bias": per_channel}, [(out, "x + bias")])


def _as_product(recipe: Recipe, x: View, weight: View, out: View, **geometry: Any) -> None:
    batch, filters, terms = x.shape[0], weight.shape[0], math.prod(weight.shape[1:])
    shape = (batch, terms, math.prod(out.shape[2:]))
    if (
        terms == x.shape[1]
        and x.shape[2:] == out.shape[2:]
        and not any(map(any, geometry["padding"]))
    ):
        columns = (x if x.layout.reshaped(shape) else densely(recipe, x)).reshaped(*shape)
    else:
        columns = recipe.temporary(x.dtype, shape)
        im2col(recipe, x, out=columns, window=weight.shape[2:], **geometry)
    matrix = densely(recipe, weight).reshaped(filters, terms)
    product(recipe, matrix, columns, out=out.reshaped(batch, filters, shape[2]))


@planner(prims.conv)
def _conv(
    recipe: Recipe, x: View, weight: View, *biases: View, out: View, groups: int, **geometry: Any
) -> None:
    is_flat = out.layout.reshaped((*out.shape[:2], math.prod(out.shape[2:]))) is not None
    is_small = out.shape[0] == 1 and out.layout.size <= _FEW_RESULTS
    if groups == 1 and is_small and is_flat and math.prod(weight.shape[2:]) <= 9:
        _as_product(recipe, x, weight, out, **geometry)
    else:
        _convolve(recipe, "Forward", x, weight, out, groups=groups, **geometry)
    _add_bias(recipe, out, biases)


@planner(prims.conv_transpose)
def _conv_transpose(
    recipe: Recipe, y: View, weight: View, *biases: View, out: View, extents: Shape, **attrs: Any
) -> None:
    _convolve(recipe, "BackwardData", out, weight, y, **attrs)
    _add_bias(recipe, out, biases)


@planner(prims.conv_weight_gradient)
def _conv_weight_gradient(
    recipe: Recipe, x: View, y: View, *, out: View, window: Shape, **attrs: Any
) -> None:
    _convolve(recipe, "BackwardFilter", x, out, y, **attrs)
