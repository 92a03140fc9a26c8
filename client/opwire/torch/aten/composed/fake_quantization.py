"""Rounding to a quantised grid and back, for quantisation-aware training. Nothing here reads."""

import math
from typing import Any

import torch
from torch import Tensor

from opwire.torch.aten.table import kernel

# The least scale that PyTorch's observer gives: float16's smallest normal number.
_LEAST_SCALE = 6.1e-5


def _levels(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """Each element's place on the grid, which may lie beyond its ends."""
    steps = x.to(torch.promote_types(x.dtype, torch.float32)) * scale.float().reciprocal()
    return (steps + zero).round() if zero.is_floating_point() else steps.round() + zero


def _quantized(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int) -> Any:
    """The values, and where they have a gradient."""
    if low > high:
        raise ValueError(f"quant_min is {low}; expected at most quant_max, {high}")
    levels = _levels(x, scale, zero)
    held = levels.nan_to_num(low).clamp(low, high)
    return ((held - zero) * scale.float()).to(x.dtype), held == levels


def _along(x: Tensor, axis: int, *parameters: Tensor) -> list[Tensor]:
    if any(values.shape != (x.shape[axis],) for values in parameters):
        raise ValueError(f"expected a scale and a zero point for each of {x.shape[axis]} channels")
    return [values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) for values in parameters]


def _single(x: Tensor, *parameters: Tensor) -> list[Tensor]:
    return [value.reshape(()).to(x.device) for value in parameters]


@kernel("fake_quantize_per_tensor_affine_cachemask")
def _by_numbers(x: Tensor, scale: float, zero: int, low: int, high: int) -> Any:
    if not low <= zero <= high:
        raise ValueError(f"zero_point is {zero}; expected {low} to {high}")
    parameters = x.new_full((), scale, dtype=torch.float32), x.new_full((), zero, dtype=torch.int64)
    return _quantized(x, *parameters, low, high)


@kernel("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def _by_tensors(x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, *ends: int) -> Any:
    scale, zero, enabled = _single(x, scale, zero, enabled)
    return _switched(x, enabled, *_quantized(x, scale, zero.long(), *ends))


def _switched(x: Tensor, enabled: Tensor, values: Tensor, mask: Tensor) -> Any:
    return values.where(enabled != 0, x), mask | (enabled == 0)


@kernel("fake_quantize_per_channel_affine_cachemask")
def _by_channel(x: Tensor, scale: Tensor, zero: Tensor, axis: int, *ends: int) -> Any:
    scale, zero = _along(x, axis, scale, zero)
    return _quantized(x, scale, zero, *ends)


def _whole(zero: Tensor, low: int, high: int) -> Tensor:
    """A learned zero point, as the level that it stands for."""
    return zero.round().clamp(low, high).long()


@kernel("_fake_quantize_learnable_per_tensor_affine")
def _learned(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, _: float = 1) -> Any:
    scale, zero = _single(x, scale, _whole(zero, low, high))
    return _quantized(x, scale, zero, low, high)[0]


@kernel("_fake_quantize_learnable_per_channel_affine")
def _learned_by_channel(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int, _: float = 1
) -> Any:
    return _by_channel(x, scale, _whole(zero, low, high), axis, low, high)[0]


def _gradients(
    grad: Tensor, x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, factor: float = 1
) -> Any:
    """Those of learned step size quantisation, with the parameters' summed to their shapes."""
    zero = _whole(zero, low, high)
    levels = _levels(x, scale, zero)
    inside, steps = (levels >= low) & (levels <= high), levels.clamp(low, high) - zero
    of_scale = grad * factor * ((steps * scale - x) * scale.reciprocal()).where(inside, steps)
    of_zero = (grad * -factor * scale).where(~inside, 0)
    return grad * inside, *(t.sum_to_size(scale.shape).flatten() for t in (of_scale, of_zero))


@kernel("_fake_quantize_learnable_per_tensor_affine_backward")
def _learned_backward(grad: Tensor, x: Tensor, scale: Tensor, zero: Tensor, *rest: Any) -> Any:
    scale, zero = _single(x, scale, zero)
    return _gradients(grad, x, scale, zero, *rest)


@kernel("_fake_quantize_learnable_per_channel_affine_backward")
def _learned_by_channel_backward(
    grad: Tensor, x: Tensor, scale: Tensor, zero: Tensor, axis: int, *rest: Any
) -> Any:
    scale, zero = _along(x, axis, scale, zero)
    return _gradients(grad, x, scale, zero, *rest)


def _grid(least: Tensor, most: Tensor, low: int, high: int, symmetric: bool) -> Any:
    """The scale and the zero point of a grid that spans a range and holds 0."""
    least, most, span = least.clamp(max=0), most.clamp(min=0), high - low
    centred = (least < 0) & (most > 0) & symmetric
    below, above = span // 2 + 1, span // 2
    step = torch.maximum(-least / below, most / above)
    least, most = (-step * below).where(centred, least), (step * above).where(centred, most)
    scale = (most.double() - least) / span
    is_flat = scale.float().reciprocal().isinf()
    zero = (low - least / scale).masked_fill(is_flat, low if abs(low) < abs(high) else high)
    zero = zero.masked_fill(centred, (low + high) / 2)
    return scale.masked_fill(is_flat, 0.1).clamp(min=_LEAST_SCALE), _whole(zero, low, high)


@kernel("_fused_moving_avg_obs_fq_helper")
def _observed(
    x: Tensor,
    observing: Tensor,
    enabled: Tensor,
    least: Tensor,
    most: Tensor,
    scale: Tensor,
    zero: Tensor,
    rate: float,
    low: int,
    high: int,
    axis: int,
    by_channel: bool = False,
    symmetric: bool = False,
) -> Any:
    """Moves the running range towards that of `x`, and quantises on the grid that spans it."""
    observing, enabled = _single(x, observing, enabled)
    rows = x.movedim(axis, 0).reshape(x.shape[axis], -1) if by_channel else x.reshape(1, -1)
    if not least.numel():
        for state, start in ((least, math.inf), (most, -math.inf), (scale, 1), (zero, 0)):
            state.resize_(len(rows)).fill_(start)
    for running, seen in zip((least, most), rows.float().aminmax(dim=1), strict=True):
        moved = seen.where(running.isinf(), running + rate * (seen - running))
        running.copy_(moved.where(observing != 0, running).view(running.shape))
    for state, new in zip((scale, zero), _grid(least, most, low, high, symmetric), strict=True):
        state.copy_(new.to(state.dtype).view(state.shape).where(enabled != 0, state))
    scale, zero = _along(x, axis, scale, zero) if by_channel else _single(x, scale, zero)
    return _switched(x, enabled, *_quantized(x, scale, zero, low, high))
