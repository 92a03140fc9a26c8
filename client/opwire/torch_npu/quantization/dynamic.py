"""Quantisation by scales that are found from the values."""

from typing import Any

import opwire.array_api as xp
from opwire.array_api.arguments import at_least, real, require_choice
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.prims.layout import Shape
from opwire.torch_npu.groups import ENDS, Groups, for_rows
from opwire.torch_npu.operands import as_rows, of_kind, probability, shaped, wide_as
from opwire.torch_npu.quantization.formats import (
    LARGEST,
    divided,
    magnitudes,
    quantized,
    quantized_dtype,
)
from opwire.torch_npu.signatures import operator
from opwire.torch_npu.type_codes import INT4, dtype_argument

__all__ = [
    "npu_dynamic_block_quant",
    "npu_dynamic_quant",
    "npu_dynamic_quant_asymmetric",
    "npu_kronecker_quant",
]

# The axes that share a scale, in each mode.
_SHARED = {"pertoken": -1, "perchannel": -2, "pertensor": None}


def _smoothed(
    x: Tensor, smooth_scales: Tensor | None, group_index: Tensor | None, quant_mode: str
) -> Tensor:
    x = of_kind("input", x)
    require_rank("input", x.layout.spec, 2)
    if smooth_scales is None:
        if group_index is not None:
            raise ValueError("got group_index without smooth_scales; expected their rows' groups")
        return x
    if quant_mode == "perchannel" and group_index is None:  # there is one for each row
        return wide(x) * wide_as(x, "smooth_scales", smooth_scales, x.shape[-2])[:, None]
    rows = as_rows(cast(x, dtypes.float32))
    groups = None if group_index is None else Groups.of("group_index", group_index, ENDS, rows)
    return (rows * for_rows(rows, "smooth_scales", smooth_scales, groups)).reshape(x.shape)


def _shared_axes(quant_mode: str, x: Tensor) -> Shape:
    require_choice("quant_mode", quant_mode, tuple(_SHARED))
    axis = _SHARED[quant_mode]
    return tuple(range(x.ndim)) if axis is None else (x.ndim + axis,)


def _squeezed(x: Tensor, axes: Shape) -> Tensor:
    return x.reshape(1) if len(axes) == x.ndim else xp.squeeze(x, axes)


@operator(spelled={"x": "input"}, unsupported="dst_type_max")
def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: Any = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Each row with its largest magnitude at that of `dst_type`, and each row's float32 scale.

    `dst_type` is int8, int4 or an 8-bit float. With `group_index`, the ends of groups of rows,
    each group has its own `smooth_scales`.
    """
    x, dtype = (
        _smoothed(input, smooth_scales, group_index, quant_mode),
        quantized_dtype("dst_type", dst_type),
    )
    axes = _shared_axes(quant_mode, x)
    scale = magnitudes(cast(x, dtypes.float32), axes) / LARGEST[dtype]
    return quantized(divided(cast(x, dtypes.float32), scale), dtype), _squeezed(scale, axes)


@operator(spelled={"x": "input"}, unsupported="dst_type_max")
def npu_dynamic_quant_asymmetric(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: Any = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """`npu_dynamic_quant` onto the whole range: input / scale + offset, and those two."""
    x, dtype = (
        _smoothed(input, smooth_scales, group_index, quant_mode),
        quantized_dtype("dst_type", dst_type),
    )
    axes, largest = _shared_axes(quant_mode, x), LARGEST[dtype]
    high, low = (cast(f(x, axes, keepdims=True), dtypes.float32) for f in (xp.max, xp.min))
    scale = (high - low) / (2 * largest + (dtype not in dtypes.FLOAT8))
    # A row of equal values has no range, and any scale but 0 can hold it.
    scale = xp.where(scale == 0, 1, scale)
    offset = largest - high / scale
    return (
        quantized(cast(x, dtypes.float32) / scale + offset, dtype),
        _squeezed(scale, axes),
        _squeezed(offset, axes),
    )


@operator(unsupported="dst_type_max")
def npu_dynamic_block_quant(
    x: Tensor,
    *,
    min_scale: float = 0.0,
    round_mode: str = "rint",
    dst_type: Any = 1,
    row_block_size: int = 1,
    col_block_size: int = 128,
    dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`npu_dynamic_quant`, with a scale for each block of a matrix.

    A positive `min_scale` limits each scale to 1 / `min_scale`.
    """
    x, dtype = of_kind("x", x), dtype_argument("dst_type", dst_type, dtypes.int8, *dtypes.FLOAT8)
    require_rank("x", x.layout.spec, 2, 3)
    *batch, rows, columns = x.shape
    down, across = (
        at_least(1, "row_block_size", row_block_size),
        at_least(1, "col_block_size", col_block_size),
    )
    padded = x
    if rows % down or columns % across:
        padded = xp.pad(x, [*[(0, 0)] * len(batch), (0, -rows % down), (0, -columns % across)])
    blocks = padded.reshape(*batch, -(-rows // down), down, -(-columns // across), across)
    scale = magnitudes(cast(blocks, dtypes.float32), (-3, -1)) / LARGEST[dtype]
    if real("min_scale", min_scale) > 0:
        scale = xp.minimum(scale, 1 / min_scale)
    y = quantized(divided(cast(blocks, dtypes.float32), scale), dtype, round_mode).reshape(
        padded.shape
    )
    return y[..., :rows, :columns], scale[..., 0, :, 0]


@operator(unsupported="dst_type_max")
def npu_kronecker_quant(
    x: Tensor,
    kronecker_p1: Tensor,
    kronecker_p2: Tensor,
    clip_ratio: float | None = None,
    dst_dtype: Any = None,
    dst_type_max: float | None = None,
) -> tuple[Tensor, Tensor]:
    """p1 · x · p2 for each (M, N) matrix of `x`, as packed int4, and each matrix's scale."""
    x = shaped("x", x, "K", "M", "N")
    dtype_argument("dst_dtype", dst_dtype, INT4, dtypes.int32)
    _, rows, columns = x.shape
    y = wide_as(x, "kronecker_p1", kronecker_p1, rows, rows) @ (
        wide(x) @ wide_as(x, "kronecker_p2", kronecker_p2, columns, columns)
    )
    ratio = 1 if clip_ratio is None else probability("clip_ratio", clip_ratio)
    scale = cast(magnitudes(y, (1, 2)), dtypes.float32) / (LARGEST[INT4] * ratio)
    return quantized(divided(y, scale), INT4), scale[:, 0, 0]
