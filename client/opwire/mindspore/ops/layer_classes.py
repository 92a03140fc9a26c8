"""The class forms of layers and losses. Many return more than their functions do."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import opwire.array_api as xp
from opwire import nn, transforms
from opwire.array_api.arguments import at_least, integers, require_choice, wrap_axis
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.mindspore.functions.random import dropped
from opwire.mindspore.functions.registry import OPERATORS, Floats, Integers, Ints, require_ndim
from opwire.mindspore.functions.sampling import resized_asymmetrically
from opwire.mindspore.later.layers import borders, convolution, ctc_losses, spatial
from opwire.mindspore.ops.primitive import CLASSES, REQUIRED, define, only
from opwire.nn.geometry import same_padding
from opwire.nn.recurrent import recurrent_layer
from opwire.prims.core import require_shape


def _convolution(rank: int) -> Callable[..., Tensor]:
    convolve = convolution(rank)

    def function(
        x: Tensor, w: Tensor, *, out_channel: int, kernel_size: Ints, **how: Any
    ) -> Tensor:
        window = spatial("kernel_size", kernel_size, rank)
        require_shape("the weight", w.layout.spec, (out_channel, *w.shape[1:2], *window))
        return convolve(x, w, padding=how.pop("pad"), groups=how.pop("group"), **how)

    return function


def _transposed(dout: Tensor, weight: Tensor, input_size: Ints, **how: Any) -> Tensor:
    """The gradient of a convolution in its input, which has the shape `input_size`."""
    require_choice("pad_mode", mode := how["pad_mode"].lower(), ("valid", "same", "pad"))
    extents, window = integers("input_size", input_size)[2:], weight.shape[2:]
    steps, gaps = spatial("stride", how["stride"], 2), spatial("dilation", how["dilation"], 2)
    if how["pad_list"] is not None or mode != "same":
        amounts = borders(how["pad"] if how["pad_list"] is None else how["pad_list"], 2)
        before = [x[0] if isinstance(x, tuple) else x for x in amounts]
    else:
        before = [pair[0] for pair in same_padding(extents, window, steps, gaps)]
    full = nn.conv_transpose2d(dout, weight, None, steps, 0, 0, how["group"], gaps)
    after = [n + b - whole for n, b, whole in zip(extents, before, full.shape[2:], strict=True)]
    return nn.pad(full, (-before[1], after[1], -before[0], after[0]))


def _pool(kind: str, rank: int) -> Callable[..., Tensor]:
    def function(x: Tensor, kernel_size: Ints, strides: Ints, pad_mode: str, **more: Any) -> Any:
        require_choice("pad_mode", mode := pad_mode.lower(), ("valid", "same", "pad")[:rank])
        require_ndim("x", x, rank + 2)
        window, steps = spatial("kernel_size", kernel_size, rank), spatial("strides", strides, rank)
        pairs = borders(more.get("pad_list", more.get("pad", 0)), rank)
        if mode == "same":
            pairs = same_padding(x.shape[2:], window, steps, (1,) * rank)
        options = {"ceil_mode": bool(more.get("ceil_mode"))}
        if kind == "avg":
            options["count_include_pad"] = more.get("count_include_pad", False)
        return getattr(nn, f"{kind}_pool{rank}d")(x, window, steps, pairs, **options)

    return function


def _nearest(x: Tensor, size: Ints, align_corners: bool, half_pixel_centers: bool) -> Tensor:
    require_ndim("x", x, 4)
    for axis, count in enumerate(spatial("size", size, 2), 2):
        extent, places = x.shape[axis], np.arange(at_least(1, "each size", count))
        if align_corners:
            sources = (2 * places * (extent - 1) + count - 1) // max(2 * count - 2, 1)
        else:
            sources = (2 * places + half_pixel_centers) * extent // (2 * count)
        x = xp.take(x, xp.asarray(sources, device=x.device), axis)
    return x


def _bilinear(x: Floats, size: Any, align_corners: bool, half_pixel_centers: bool) -> Tensor:
    require_ndim("x", x, 4)
    height, width = spatial("size", size.tolist() if isinstance(size, Tensor) else size, 2)
    if align_corners and half_pixel_centers:
        raise ValueError("align_corners and half_pixel_centers are both True; expected one at most")
    if align_corners or half_pixel_centers:
        return nn.interpolate(x, (height, width), None, "bilinear", align_corners)
    rows = resized_asymmetrically(wide(x), 2, height)
    return cast(resized_asymmetrically(rows, 3, width), x.dtype)


def _l2_normalize(x: Floats, axis: Ints, epsilon: float) -> Tensor:
    squares = xp.sum(xp.square(wide(x)), integers("axis", axis), keepdims=True)
    return cast(wide(x) * xp.rsqrt(xp.maximum(squares, epsilon)), x.dtype)


def _layer_norm(x: Floats, gamma: Floats, beta: Floats, epsilon: float, **begin: int) -> Any:
    first = wrap_axis(begin["begin_norm_axis"], x.shape)
    require_shape("gamma", gamma.layout.spec, x.shape[begin["begin_params_axis"] :])
    axes = tuple(range(first, x.ndim))
    y = cast(nn.layer_norm(x, x.shape[first:], eps=epsilon) * gamma + beta, x.dtype)
    return y, xp.mean(x, axes, keepdims=True), xp.var(x, axes, keepdims=True)


def _batch_norm(x: Floats, scale: Any, bias: Any, mean: Any, variance: Any, **how: Any) -> Any:
    """(y, the batch's mean and variance, twice). Training also updates `mean` and `variance`."""
    training, axes = how["is_training"], (0, *range(2, x.ndim))
    y = nn.batch_norm(x, mean, variance, scale, bias, training, how["momentum"], how["epsilon"])
    statistics = (xp.mean(x, axes), xp.var(x, axes)) if training else (mean, variance)
    return (y, *statistics, *statistics)


def _dropout(x: Floats, keep_prob: float, axes: int | None = None, **seeds: int) -> Any:
    seed = sum(value << 32 * place for place, value in enumerate(seeds.values()))
    y, kept = dropped(x, 1 - keep_prob, axes or x.ndim, seed or None)
    return y, kept if axes else cast(kept, x.dtype)


def _softmax_cross_entropy(logits: Floats, labels: Floats) -> tuple[Tensor, Tensor]:
    scores = nn.log_softmax(logits, -1)
    return -xp.sum(labels * scores, -1), xp.exp(scores) - labels


def _sparse_cross_entropy(logits: Floats, labels: Integers, is_grad: bool) -> Any:
    loss = partial(nn.cross_entropy, target=labels)
    return transforms.grad(loss)(logits) if is_grad else loss(logits)


def _nll_loss(logits: Floats, labels: Integers, weight: Floats, **how: Any) -> Any:
    counted = labels != how["ignore_index"]
    total = xp.sum(xp.where(counted, xp.take(weight, xp.where(counted, labels, 0)), 0))
    return OPERATORS["nll_loss"](logits, labels, weight, **how), total


def _ctc_loss(x: Floats, indices: Integers, values: Integers, lengths: Integers) -> Any:
    """The last class is the blank, and a label of that class ends its sequence."""
    require_ndim("x", x, 3)
    blank, rows = x.shape[2] - 1, [[] for _ in range(x.shape[1])]  # type: ignore[var-annotated]
    for (row, _), label in zip(indices.tolist(), values.tolist(), strict=True):
        rows[row].append(min(label, blank))
    rows = [row[: row.index(blank)] if blank in row else row for row in rows]
    targets = xp.asarray([label for row in rows for label in row], xp.int64, device=x.device)
    sizes = tuple(lengths.tolist()), tuple(map(len, rows)), blank

    def losses(scores: Tensor) -> Tensor:
        return ctc_losses(nn.log_softmax(scores, 2), targets, *sizes)[0]

    return losses(x), transforms.grad(lambda y: xp.sum(losses(y)))(transforms.stop_gradient(x))


def _dynamic_rnn(
    x: Floats, w: Floats, b: Floats, seq_length: None, *initial: Any, **how: Any
) -> Any:
    """An LSTM whose weight holds the input, candidate, forget and output gates, in that order."""
    if seq_length is not None:
        raise ValueError("seq_length is given; expected None")
    width, order = x.shape[2], [0, 2, 1, 3]
    w = xp.concat([xp.split(w, 4, 1)[n] for n in order], 1)
    b = xp.concat([xp.split(b, 4)[n] + (how["forget_bias"] if n == 2 else 0) for n in order])
    found = recurrent_layer(x, [s[0] for s in initial], w[:width], w[width:], b, cell="lstm")
    h, c = found.states
    gates = [found.gates[:, :, n] for n in order]
    return tuple(cast(y, x.dtype) for y in (h, h, c, *gates, xp.tanh(c)))


def _define_restricted(name: str, function: Any, fixed: str, **defaults: Any) -> None:
    """The settings named in `fixed` must keep their defaults."""
    define(name, only(function, **{key: defaults[key] for key in fixed.split()}), **defaults)


_KERNEL = {"out_channel": REQUIRED, "kernel_size": REQUIRED}
_WINDOW = {"kernel_size": 1, "strides": 1, "pad_mode": "valid"}
_STEPS = {"stride": 1, "dilation": 1, "group": 1}
for _rank, _layout in ((2, "NCHW"), (3, "NCDHW")):
    _define_restricted(
        f"Conv{_rank}D", _convolution(_rank), "mode data_format",
        **_KERNEL, mode=1, pad_mode="valid", pad=0, **_STEPS, data_format=_layout,
    )  # fmt: skip
    define(f"Dropout{_rank}D", partial(_dropout, axes=2), keep_prob=0.5)
    define(f"AdaptiveAvgPool{_rank}D", f"adaptive_avg_pool{_rank}d", output_size=REQUIRED)
for _name in ("Conv2DTranspose", "Conv2DBackpropInput"):
    _define_restricted(
        _name, _transposed, "mode data_format",
        **_KERNEL, pad_mode="valid", pad=0, pad_list=None, mode=1, **_STEPS, data_format="NCHW",
    )  # fmt: skip
for _name in ("Max", "Avg"):
    _function = _pool(_name.lower(), 2)
    _define_restricted(f"{_name}Pool", _function, "data_format", **_WINDOW, data_format="NCHW")
_define_restricted(
    "MaxPool3D", _pool("max", 3), "data_format",
    **_WINDOW, pad_list=0, ceil_mode=None, data_format="NCDHW",
)  # fmt: skip
_define_restricted(
    "AvgPool3D", _pool("avg", 3), "divisor_override data_format",
    **_WINDOW, pad=0, ceil_mode=False, count_include_pad=True, divisor_override=0,
    data_format="NCDHW",
)  # fmt: skip
_define_restricted(
    "BatchNorm", _batch_norm, "data_format",
    is_training=False, epsilon=1e-05, momentum=0.1, data_format="NCHW",
)  # fmt: skip
_define_restricted(
    "CTCLoss", _ctc_loss,
    "preprocess_collapse_repeated ctc_merge_repeated ignore_longer_outputs_than_inputs",
    preprocess_collapse_repeated=False, ctc_merge_repeated=True,
    ignore_longer_outputs_than_inputs=False,
)  # fmt: skip
_define_restricted(
    "DynamicRNN", _dynamic_rnn,
    "cell_type direction cell_depth use_peephole keep_prob cell_clip num_proj time_major "
    "activation",
    cell_type="LSTM", direction="UNIDIRECTIONAL", cell_depth=1, use_peephole=False, keep_prob=1.0,
    cell_clip=-1.0, num_proj=0, time_major=True, activation="tanh", forget_bias=0.0,
    is_training=True,
)  # fmt: skip
_define_restricted("BiasAdd", "bias_add", "data_format", data_format="NCHW")

_CORNERS = {"align_corners": False, "half_pixel_centers": False}
define("ResizeNearestNeighbor", _nearest, size=REQUIRED, **_CORNERS)
define("ResizeBilinear", _bilinear, size=REQUIRED, **_CORNERS)
define("ResizeBilinearV2", _bilinear, **_CORNERS)
define("AdaptiveMaxPool2D", "adaptive_max_pool2d", output_size=REQUIRED)
define("Dropout", _dropout, keep_prob=0.5, Seed0=0, Seed1=0)
define("Elu", "elu", alpha=1.0)
define("GeLU", partial(OPERATORS["gelu"], approximate="tanh"))
define("L2Normalize", _l2_normalize, axis=0, epsilon=0.0001)
define("LayerNorm", _layer_norm, begin_norm_axis=1, begin_params_axis=1, epsilon=1e-07)
define("LogSoftmax", "log_softmax", axis=-1)
define("LRN", "lrn", depth_radius=5, bias=1.0, alpha=1.0, beta=0.5, norm_region="ACROSS_CHANNELS")
define("Softmax", "softmax", axis=-1)
CLASSES["Gelu"] = CLASSES["GeLU"]

define("BCEWithLogitsLoss", "binary_cross_entropy_with_logits", reduction="mean")
define("BinaryCrossEntropy", "binary_cross_entropy", reduction="mean")
define("CTCGreedyDecoder", "ctc_greedy_decoder", merge_repeated=True)
define("CTCLossV2", "ctc_loss", blank=0, reduction="none", zero_infinity=False)
define("KLDivLoss", "kl_div", reduction="mean")
define("L2Loss", lambda x: xp.sum(xp.square(x)) / 2)
define("NLLLoss", _nll_loss, reduction="mean", ignore_index=-100)
define(
    "SigmoidCrossEntropyWithLogits", partial(nn.binary_cross_entropy_with_logits, reduction="none")
)
define("SmoothL1Loss", "smooth_l1_loss", beta=1.0, reduction="none")
define("SoftmaxCrossEntropyWithLogits", _softmax_cross_entropy)
define("SparseSoftmaxCrossEntropyWithLogits", _sparse_cross_entropy, is_grad=False)
