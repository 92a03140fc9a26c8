"""Later layers and losses."""

import math
from collections.abc import Callable
from typing import Any

import opwire.array_api as xp
from opwire import nn, transforms
from opwire.array_api.arguments import at_least, integers, require_choice
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.mindspore.functions.random import dropped
from opwire.mindspore.functions.registry import (
    OPERATORS,
    Floats,
    Integers,
    Ints,
    add_later,
    later,
    require_ndim,
)
from opwire.nn import ctc
from opwire.nn.geometry import per_axis


def spatial(name: str, values: Ints, rank: int) -> tuple[int, ...]:
    """One number for each spatial axis. MindSpore may list the batch and the channels too."""
    numbers = integers(name, values)
    return per_axis(name, numbers[2:] if len(numbers) == rank + 2 else numbers, rank)


def borders(padding: Ints, rank: int) -> Any:
    """One amount, one for each axis, or (before, after) for each axis in turn."""
    amounts = integers("padding", padding)
    if len(amounts) == 2 * rank:
        return tuple(zip(amounts[::2], amounts[1::2], strict=True))
    return per_axis("padding", amounts, rank)


def convolution(rank: int) -> Callable[..., Tensor]:
    def function(
        input: Floats,
        weight: Floats,
        bias: Floats | None = None,
        stride: Ints = 1,
        pad_mode: str = "valid",
        padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
    ) -> Any:
        """Convolve with an (out, in / groups, kernel...) weight. `padding` needs "pad"."""
        require_choice("pad_mode", mode := pad_mode.lower(), ("valid", "same", "pad"))
        if mode != "pad" and any(integers("padding", padding)):
            raise ValueError(f"padding is {padding} with pad_mode {mode!r}; expected 0, or 'pad'")
        steps, gaps = spatial("stride", stride, rank), spatial("dilation", dilation, rank)
        pairs = borders(padding, rank) if mode == "pad" else mode
        return getattr(nn, f"conv{rank}d")(input, weight, bias, steps, pairs, gaps, groups)

    return function


def average_pool(rank: int, default_stride: int | None = 1) -> Callable[..., Tensor]:
    def function(
        input_x: Floats,
        kernel_size: Ints = 1,
        stride: Ints | None = default_stride,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = 0,
    ) -> Any:
        """The mean of each window."""
        pool, window = getattr(nn, f"avg_pool{rank}d"), spatial("kernel_size", kernel_size, rank)
        steps = window if stride is None else spatial("stride", stride, rank)
        if divisor_override and ceil_mode:
            raise ValueError("got divisor_override with ceil_mode; expected only one of them")
        padded = count_include_pad or bool(divisor_override)
        means = pool(input_x, window, steps, borders(padding, rank), ceil_mode, padded)
        return means * (math.prod(window) / divisor_override) if divisor_override else means

    return function


def plane_dropout(input: Floats, p: float = 0.5, training: bool = True) -> Tensor:
    return dropped(input, p, 2)[0] if training else input


@later()
def softmax(x: Floats, axis: Any = -1, *, dtype: Any = None) -> Tensor:
    """exp(x), scaled to sum to 1 along `axis`."""
    (axis,) = integers("axis", axis)
    return nn.softmax(x if dtype is None else cast(x, dtype), axis)


@later()
def bias_add(input_x: Tensor, bias: Tensor) -> Any:
    """With `bias` added along axis 1."""
    return OPERATORS["add"](input_x, bias.reshape(input_x.shape[1], *[1] * (input_x.ndim - 2)))


@later()
def dense(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input · weightᵀ + bias."""
    if weight.ndim == 1:
        return input @ weight if bias is None else input @ weight + bias
    return nn.linear(input, weight, bias)


@later()
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """(..., C·r², H, W) as (..., C, H·r, W·r)."""
    (*batch, channels, height, width), r = input.shape, at_least(1, "the factor", upscale_factor)
    x = input.reshape(math.prod(batch), channels // r**2, r, r, height, width)
    return x.transpose(0, 1, 4, 2, 5, 3).reshape(*batch, x.shape[1], height * r, width * r)


@later()
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    (*batch, channels, height, width), r = input.shape, at_least(1, "the factor", downscale_factor)
    x = input.reshape(math.prod(batch), channels, height // r, r, width // r, r)
    return x.transpose(0, 1, 3, 5, 2, 4).reshape(*batch, channels * r**2, height // r, width // r)


def ctc_losses(log_probs: Tensor, targets: Tensor, *sizes: Any) -> tuple[Tensor, Tensor]:
    """Each sequence's loss, and the forward variables. `sizes` are `ctc.ctc_loss`'s others."""

    def forward(scores: Tensor, labels: Tensor) -> Any:
        found = ctc.ctc_loss(scores, labels, *sizes)
        return found, (scores, labels, found)

    def backward(kept: Any, cotangents: Any) -> Any:
        scores, labels, found = kept
        slopes = ctc.ctc_loss_backward(
            cotangents[0], scores, labels, *sizes[:2], *found, *sizes[2:]
        )
        return slopes, None

    losses = transforms.custom_vjp(lambda scores, labels: forward(scores, labels)[0])
    losses.defvjp(forward, backward)
    return losses(log_probs, targets)  # type: ignore[no-any-return]


@later()
def ctc_loss(
    log_probs: Floats,
    targets: Integers,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> tuple[Tensor, Tensor]:
    """The CTC loss of (T, batch, classes), and the forward variables. Waits for the lengths."""
    require_choice("reduction", reduction, ("none", "mean", "sum"))
    require_ndim("log_probs", log_probs, 3)
    frames, counts = (
        tuple(x.tolist() if isinstance(x, Tensor) else x) for x in (input_lengths, target_lengths)
    )
    loss, paths = ctc_losses(log_probs, targets, frames, counts, blank, zero_infinity)
    if zero_infinity:
        loss = xp.where(loss == math.inf, 0, loss)
    if reduction == "mean":
        divisors = xp.asarray([max(n, 1) for n in counts], loss.dtype, device=loss.device)
        loss = xp.mean(loss / divisors)
    return (xp.sum(loss) if reduction == "sum" else loss), paths


add_later(
    **{
        name: getattr(nn, name)
        for name in """
            adaptive_avg_pool1d adaptive_avg_pool3d adaptive_max_pool1d batch_norm celu elu
            embedding fold group_norm hardsigmoid hardtanh huber_loss layer_norm logsigmoid
            max_pool1d prelu softplus unfold
        """.split()  # noqa: SIM905
    },
    avg_pool1d=average_pool(1),
    avg_pool3d=average_pool(3),
    binary_cross_entropy=lambda logits, labels, weight=None, reduction="mean": (
        nn.binary_cross_entropy(logits, labels, weight, reduction=reduction)
    ),
    conv1d=convolution(1),
    conv3d=convolution(3),
    cosine_similarity=lambda x1, x2, dim=1, eps=1e-08: nn.cosine_similarity(x1, x2, dim, eps),
    dropout1d=plane_dropout,
    glu=lambda x, axis=-1: nn.glu(x, axis),
    l1_loss=lambda input, target, reduction="mean": nn.l1_loss(input, target, reduction=reduction),
    tanhshrink=lambda input: input - xp.tanh(input),
    threshold=lambda input, thr, value: xp.where(input > thr, input, value),
)
