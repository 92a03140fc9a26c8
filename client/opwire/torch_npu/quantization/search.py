"""Quantisation to int8: the search for a scale, dynamic scales, and the product."""

import math
from typing import Any

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import real
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.torch_npu.operands import (
    of_kind,
    one_of_dtypes,
    only_defaults,
    probability,
    real_operand,
    shaped,
    wide_as,
)

__all__ = ["npu_dynamic_quant", "npu_ifmr", "npu_quant_matmul"]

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


@api("torch_npu")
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


@api("torch_npu")
@only_defaults(group_index=None, dst_type=None, quant_mode="pertoken")
def npu_dynamic_quant(x: Tensor, *, smooth_scales: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each row as int8, with its largest magnitude at 127; and each row's float32 scale."""
    z = cast(of_kind("x", x), dtypes.float32)
    require_rank("x", z.layout.spec, 2)
    if smooth_scales is not None:
        z = z * wide_as(z, "smooth_scales", smooth_scales, z.shape[-1])
    scale = (xp.max(abs(z), -1) if z.shape[-1] else xp.sum(z, -1)) / 127
    return _saturated(z / xp.where(scale == 0, 1, scale)[..., None]), scale


def _saturated(x: Tensor) -> Tensor:
    return cast(xp.clip(xp.round(x), -128, 127), dtypes.int8)


def _per_column(name: str, value: Tensor, product: Tensor) -> Tensor:
    x, columns = shaped(name, value, "N", beside=product), product.shape[-1]
    if x.size not in (1, columns):
        raise ValueError(f"{name} has shape {x.shape}; expected (1,) or ({columns},)")
    return cast(x, dtypes.float32)


@api("torch_npu")
@only_defaults(
    **dict.fromkeys(("x1_dtype", "x2_dtype", "pertoken_scale_dtype", "scale_dtype", "group_sizes"))
)
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: Any = None,
) -> Tensor:
    """(x1 · x2 + bias) · scale · pertoken_scale + offset, with the int8 product exact.

    A floating-point bias is added after the scaling. The result is int8 unless told otherwise.
    """
    x1 = of_kind("x1", x1, frozenset({dtypes.int8}))
    x2 = of_kind("x2", x2, frozenset({dtypes.int8}), beside=x1)
    require_rank("x1", x1.layout.spec, 2)
    if x2.shape[-2:-1] != x1.shape[-1:]:
        raise ValueError(f"x2 has shape {x2.shape}; expected (..., {x1.shape[-1]}, N)")
    wanted = dtypes.int8 if output_dtype is None else output_dtype
    wanted = one_of_dtypes("output_dtype", wanted, dtypes.int8, *dtypes.HALF)
    product = bind(prims.int8_matmul, x1, x2)
    if bias is not None:
        kinds = dtypes.FLOATING | {dtypes.int32}
        bias = shaped("bias", bias, x2.shape[-1], kinds=kinds, beside=x1)
        if bias.dtype is dtypes.int32:
            product, bias = product + bias, None
    y = cast(product, dtypes.float32) * _per_column("scale", scale, product)
    if pertoken_scale is not None:
        y = y * wide_as(y, "pertoken_scale", pertoken_scale, x1.shape[-2])[:, None]
    for name, added in (("bias", bias), ("offset", offset)):
        if added is not None:
            y = y + _per_column(name, added, y)
    return _saturated(y) if wanted is dtypes.int8 else cast(y, wanted)
