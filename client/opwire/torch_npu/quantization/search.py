"""The search for the scale that quantises a tensor best."""

import math

import opwire.array_api as xp
from opwire.array_api.arguments import real
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.torch_npu.operands import (
    of_kind,
    probability,
    real_operand,
    shaped,
)
from opwire.torch_npu.signatures import operator

__all__ = ["npu_ifmr"]

_SMALLEST_SCALE = 1.1920929e-7
_MOST_TRIALS = 2**16
# Scales are tried together, up to about this many elements.
_TRIAL_ELEMENTS = 2**20


def _trial_ratios(start: float, end: float, step: float, like: Tensor) -> Tensor:
    if not (step > 0 and 0 <= (end - start) / step < _MOST_TRIALS):
        raise ValueError(
            f"search_start is {start}, search_end is {end} and search_step is {step}; "
            f"expected a rising search of up to {_MOST_TRIALS} steps"
        )
    return start + xp.arange(math.floor((end - start) / step) + 1, device=like.device) * step


def _squared_errors(x: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    """The error of quantising flat `x` by each scale and offset."""
    scales, offsets = cast(scales, x.dtype)[:, None], cast(offsets, x.dtype)[:, None]
    errors, step = [], max(_TRIAL_ELEMENTS // x.size, 1)
    for start in range(0, len(scales), step):
        scale, offset = scales[start : start + step], offsets[start : start + step]
        levels = xp.clip(xp.round(x / scale), -128 - offset, 127 - offset)
        errors.append(xp.sum(xp.square(levels * scale - x), 1))
    return xp.concat(errors)


@operator()
def npu_ifmr(
    data: Tensor,
    data_min: Tensor,
    data_max: Tensor,
    cumsum: Tensor,
    min_percentile: float,
    max_percentile: float,
    search_start: float,
    search_end: float,
    search_step: float,
    with_offset: bool,
) -> tuple[Tensor, Tensor]:
    """The float32 scale and offset that quantise `data` to int8 with the least squared error.

    `cumsum` is the cumulative histogram of `data`, over equal bins from its minimum to its maximum.
    """
    data = of_kind("data", data)
    cumsum = shaped("cumsum", cumsum, "bins", kinds=dtypes.INTEGRAL, beside=data)
    for name, x in (("data", data), ("cumsum", cumsum)):
        if not x.size:
            raise ValueError(f"{name} has shape {x.shape}; expected at least one element")
    data_min = of_kind("data_min", data_min, beside=data)
    least = real_operand("data_min", data_min, dtypes.float64)
    span = real_operand("data_max", data_max, dtypes.float64) - least
    lower = probability("min_percentile", min_percentile)
    low, high = (
        least + span * xp.count_nonzero(cumsum / data.size < fraction) / cumsum.size
        for fraction in (1 - lower, probability("max_percentile", max_percentile))
    )
    start, end = real("search_start", search_start), real("search_end", search_end)
    ratios = _trial_ratios(start, end, real("search_step", search_step), data)
    if with_offset:
        low = xp.minimum(low, 0)
        scales = (ratios * xp.maximum(high, 0) - low) / 255
    else:
        scales = ratios * xp.maximum(abs(high), abs(low)) / 127
    scales = xp.where(scales < _SMALLEST_SCALE, 1, scales)
    offsets = -xp.round(low / scales) - 128 if with_offset else xp.zeros_like(scales)
    best = xp.argmin(_squared_errors(wide(data).reshape(-1), scales, offsets))
    best = best.reshape(data_min.shape)
    return xp.take(cast(scales, dtypes.float32), best), xp.take(cast(offsets, dtypes.float32), best)
