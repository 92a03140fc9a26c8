"""Pooling, convolution and the other layers. Images are NCHW."""

import math
from typing import Any

import opwire.array_api as xp
from opwire import nn, prims
from opwire.array_api.arguments import at_least, integers, require_choice
from opwire.array_api.dispatch import bind, bind_all
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.mindspore.functions.registry import (
    Floats,
    Integers,
    Ints,
    Numbers,
    operator,
    require_ndim,
)
from opwire.nn.geometry import per_axis, same_padding
from opwire.nn.neighbours import neighbour_means
from opwire.nn.pooling import adaptive_max_pool_with_places, maxima_places, pooling_attrs
from opwire.prims import dtypes
from opwire.prims.core import require_shape
from opwire.prims.layout import Shape
from opwire.prims.window import window_positions


def _spatial(name: str, values: Ints) -> Shape:
    """(height, width) from one number, two, or (1, 1, height, width)."""
    numbers = integers(name, values)
    pair = per_axis(
        name, numbers[2:] if len(numbers) == 4 and numbers[:2] == (1, 1) else numbers, 2
    )
    return tuple(at_least(1, name, number) for number in pair)


def pooling_geometry(x: Tensor, kernel_size: Ints, strides: Ints, pad_mode: str) -> list[Any]:
    """The window, the strides and the padding."""
    require_choice("pad_mode", pad_mode.lower(), ("valid", "same"))
    require_ndim("x", x, 4)
    window, steps = _spatial("kernel_size", kernel_size), _spatial("strides", strides)
    same = pad_mode.lower() == "same"
    return [window, steps, same_padding(x.shape[2:], window, steps, (1, 1)) if same else 0]


@operator()
def avg_pool2d(
    x: Floats,
    kernel_size: Ints = 1,
    strides: Ints = 1,
    pad_mode: str | Ints = "valid",
    data_format: str = "NCHW",
    *,
    padding: Ints | None = None,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window. With `pad_mode="same"`, padding does not count.

    A numeric `padding`, which may stand in the place of `pad_mode`, follows release 2.
    """
    require_choice("data_format", data_format, ("NCHW",))
    if not isinstance(pad_mode, str):
        padding = pad_mode
        pad_mode = "valid"
    window, steps, pairs = pooling_geometry(x, kernel_size, strides, pad_mode)
    if padding is None:
        return nn.avg_pool2d(x, window, steps, pairs, ceil_mode, False)
    return nn.avg_pool2d(x, window, steps, _borders(padding), ceil_mode, count_include_pad)


def _borders(padding: Ints) -> Any:
    """One number, two, or (top, bottom, left, right)."""
    amounts = integers("padding", padding)
    return (amounts[:2], amounts[2:]) if len(amounts) == 4 else per_axis("padding", amounts, 2)


def _max_pool(rank: int, x: Tensor, return_indices: bool, *geometry: Any) -> Any:
    require_ndim("x", x, rank + 2)
    attrs = pooling_attrs(x, *geometry)
    values = bind(prims.max_pool, x, **attrs)
    if not return_indices:
        return values
    return values, maxima_places(x, attrs)


@operator()
def max_pool2d(
    x: Floats,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    return_indices: bool = False,
    ceil_mode: bool = False,
) -> Any:
    """The largest element of each window, and if asked its int64 position in the plane."""
    return _max_pool(2, x, return_indices, kernel_size, stride, padding, dilation, ceil_mode)


@operator()
def max_pool3d(
    x: Floats,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest element of each window, and if asked its int64 position in the volume."""
    return _max_pool(3, x, return_indices, kernel_size, stride, padding, dilation, ceil_mode)


@operator()
def adaptive_avg_pool2d(input_x: Floats, output_size: Ints) -> Tensor:
    """The means of windows that are sized to give `output_size` of them."""
    return nn.adaptive_avg_pool2d(input_x, output_size)


@operator()
def adaptive_max_pool2d(input_x: Floats, output_size: Ints, return_indices: bool = False) -> Any:
    """The maxima of windows that are sized to give `output_size`, and if asked their positions."""
    if return_indices:
        return adaptive_max_pool_with_places(2, input_x, output_size)
    return nn.adaptive_max_pool2d(input_x, output_size)


@operator()
def conv2d(
    x: Floats,
    weight: Floats,
    bias: Floats | None = None,
    stride: Ints = 1,
    pad_mode: str = "valid",
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve with an (out, in / groups, kh, kw) weight. `padding` needs `pad_mode="pad"`."""
    require_choice("pad_mode", pad_mode.lower(), ("valid", "same", "pad"))
    require_ndim("x", x, 4)
    require_ndim("weight", weight, 4)
    if pad_mode.lower() != "pad" and any(integers("padding", padding)):
        raise ValueError(f"padding is {padding} with pad_mode {pad_mode!r}; expected 0, or 'pad'")
    steps, gaps = _spatial("stride", stride), _spatial("dilation", dilation)
    pairs: Any = "same" if pad_mode.lower() == "same" else _borders(padding)
    return nn.conv2d(x, weight, bias, steps, pairs, gaps, groups)


@operator()
def deformable_conv2d(
    x: Floats,
    weight: Floats,
    offsets: Floats,
    kernel_size: Ints,
    strides: Ints,
    padding: Ints,
    bias: Floats | None = None,
    dilations: Ints = (1, 1, 1, 1),
    groups: int = 1,
    deformable_groups: int = 1,
    modulated: bool = True,
) -> Tensor:
    """Convolve with each tap moved. `offsets` has all column shifts, all row shifts, all masks."""
    require_ndim("x", x, 4)
    amounts = integers("padding", padding)
    if not modulated or len(amounts) != 4:
        raise ValueError(
            f"modulated is {modulated} and padding {padding}; "
            "expected True and (top, bottom, left, right)"
        )
    window, pairs = _spatial("kernel_size", kernel_size), _borders(amounts)
    steps, gaps = _spatial("strides", strides), _spatial("dilations", dilations)
    outputs = window_positions(x.shape[2:], window, steps, pairs, gaps)
    taps = (3, at_least(1, "deformable_groups", deformable_groups), *window)
    require_shape("offsets", offsets.layout.spec, (len(x), math.prod(taps), *outputs))
    operands = [x, offsets.reshape(len(x), *taps, *outputs), weight, bias]
    inputs = [cast(y, dtypes.accumulator(x.dtype)) for y in operands if y is not None]
    attrs = {"stride": steps, "padding": pairs, "dilation": gaps, "groups": groups}
    return cast(bind_all(prims.deform_conv, inputs, attrs)[0], x.dtype)


@operator()
def col2im(
    input_x: Numbers,
    output_size: Ints | Tensor,
    kernel_size: Ints,
    dilation: Ints,
    padding_value: Ints,
    stride: Ints,
) -> Tensor:
    """Add (N, C, kh·kw, blocks) back into an image. `padding_value` is the padding's width."""
    require_ndim("input_x", input_x, 4)
    size = output_size.tolist() if isinstance(output_size, Tensor) else output_size
    extents, window = _spatial("output_size", size), _spatial("kernel_size", kernel_size)
    steps, gaps = _spatial("stride", stride), _spatial("dilation", dilation)
    pairs = tuple((n, n) for n in per_axis("padding_value", padding_value, 2))
    batch, channels, _, blocks = input_x.shape
    require_shape("input_x", input_x.layout.spec, (batch, channels, math.prod(window), blocks))
    columns = input_x.reshape(batch, channels * math.prod(window), blocks)
    attrs = {"window": window, "stride": steps, "padding": pairs, "dilation": gaps}
    return bind(prims.col2im, columns, extents=extents, **attrs)


@operator()
def lrn(
    x: Floats,
    depth_radius: int = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
    norm_region: str = "ACROSS_CHANNELS",
) -> Tensor:
    """x / (bias + alpha · Σ x²)^beta, summed over the channels within `depth_radius`."""
    require_choice("norm_region", norm_region, ("ACROSS_CHANNELS",))
    require_ndim("x", x, 4)
    radius = at_least(0, "depth_radius", depth_radius)
    exact = wide(x)
    means, count = neighbour_means(xp.square(exact), radius, across_channels=True)
    base = bias + alpha * count * means
    return cast(exact * (xp.rsqrt(base) if beta == 0.5 else base**-beta), x.dtype)


@operator()
def ctc_greedy_decoder(
    inputs: Floats, sequence_length: Integers, merge_repeated: bool = True
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Decode (T, batch, classes) scores, in which the last class is the blank.

    Returns the labels' (batch, position) rows, the labels, the shape that holds them, and minus
    the sum of each sequence's best scores.
    """
    require_ndim("inputs", inputs, 3)
    steps, batch, classes = inputs.shape
    require_shape("sequence_length", sequence_length.layout.spec, (batch,))
    lengths = bind(prims.checked_ids, sequence_length, count=steps + 1)
    running = xp.arange(steps, device=inputs.device) < lengths[:, None]
    best = xp.argmax(inputs, 2).T
    kept = running & (best != classes - 1)
    if merge_repeated:
        kept = kept & (best != nn.pad(best, (1, -1), value=-1))
    counts = xp.cumulative_sum(kept, 1)
    rows, columns = xp.nonzero(kept)
    return (
        xp.stack([rows, counts[rows, columns] - 1], 1),
        best[rows, columns],
        nn.pad(xp.max(counts)[None], (1, 0), value=batch),
        -xp.sum(xp.where(running, xp.max(inputs, 2).T, 0), 1, keepdims=True),
    )
