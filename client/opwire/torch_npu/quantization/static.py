"""Quantisation by scales that are given, and its inverse."""

from typing import Any

import opwire.array_api as xp
from opwire.array_api.arguments import integer, require_choice, wrap_axis
from opwire.array_api.promotion import cast, tensor
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.torch_npu.groups import ENDS, Groups, for_rows
from opwire.torch_npu.operands import of_kind, shaped, spread_over, target, zero_or_one
from opwire.torch_npu.quantization.formats import (
    LARGEST,
    QUANTIZED,
    converted,
    pack_int4,
    pack_scale,
    quantized,
    unpack_int4,
)
from opwire.torch_npu.signatures import operator
from opwire.torch_npu.tensors.selection import scatter_update_
from opwire.torch_npu.type_codes import INT4, dtype_argument

__all__ = [
    "npu_anti_quant",
    "npu_convert_weight_to_int4pack",
    "npu_group_quant",
    "npu_quant_scatter",
    "npu_quant_scatter_",
    "npu_quantize",
    "npu_trans_quant_param",
]


def _along(x: Tensor, name: str, value: Tensor, axis: int) -> Tensor:
    factor = of_kind(name, value, dtypes.REAL, beside=x)
    if factor.ndim == 1:
        factor = factor.reshape(factor.size, *[1] * (x.ndim - 1 - axis))
    return spread_over(x, name, factor)


@operator()
def npu_quantize(
    self: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    dtype: Any,
    axis: int = 1,
    div_mode: bool = True,
) -> Tensor:
    """self / scales + zero_points, rounded to `dtype`; or self · scales, without `div_mode`.

    The scales lie along `axis`. int4 is packed eight to an int32.
    """
    x = cast(of_kind("self", self), dtypes.float32)
    wanted = dtype_argument("dtype", dtype, *LARGEST, dtypes.uint8, dtypes.int32)
    # The default names the channels of a batch, and stands for the only axis of a vector.
    axis = wrap_axis(min(integer("axis", axis), 0) if x.ndim == 1 else axis, x.shape)
    scale = _along(x, "scales", scales, axis)
    y = x / scale if div_mode else x * scale
    if zero_points is not None:
        zero = of_kind("zero_points", zero_points, dtypes.REAL, beside=x)
        # A whole zero point is added after rounding, as in PyTorch. That matters for ties.
        is_whole = zero.dtype in dtypes.INTEGRAL and wanted not in dtypes.FLOAT8
        y = (xp.round(y) if is_whole else y) + _along(x, "zero_points", zero, axis)
    return quantized(y, wanted)


@operator()
def npu_group_quant(
    x: Tensor,
    scale: Tensor,
    group_index: Tensor,
    *,
    offset: Tensor | None = None,
    dst_dtype: Any = None,
) -> Tensor:
    """x · scale + offset as int8 or int4, with a row of `scale` for each group of rows.

    `group_index` has the groups' ends.
    """
    y = cast(shaped("x", x, "S", "H"), dtypes.float32)
    y = y * for_rows(y, "scale", scale, Groups.of("group_index", group_index, ENDS, y))
    y = y if offset is None else y + spread_over(y, "offset", offset)
    return quantized(y, dtype_argument("dst_dtype", dst_dtype, dtypes.int8, INT4))


@operator()
def npu_anti_quant(
    x: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    dst_dtype: Any = None,
    src_dtype: Any = None,
) -> Tensor:
    """(x + offset) · scale, as float16 unless told otherwise. An int32 holds eight int4."""
    x = of_kind("x", x, QUANTIZED)
    is_packed = x.dtype is dtypes.int32
    dtype_argument("src_dtype", src_dtype, INT4 if is_packed else x.dtype)
    y = converted(unpack_int4(x if x.ndim else x[None]) if is_packed else x)
    y = y if offset is None else y + spread_over(y, "offset", offset)
    wanted = dtype_argument("dst_dtype", dst_dtype, dtypes.float16, dtypes.bfloat16, dtypes.float32)
    return cast(y * spread_over(y, "scale", scale), wanted)


@operator(nullable="round_mode")
def npu_trans_quant_param(
    scale: Tensor, offset: Tensor | None = None, round_mode: int = 0
) -> Tensor:
    """Scales and offsets packed into the int64 that the quantised products take.

    A scale keeps 19 of its bits: the first in mode 0, and the nearest in mode 1.
    """
    scale = of_kind("scale", scale)
    require_rank("scale", scale.layout.spec, 1)
    offset = None if offset is None else of_kind("offset", offset, beside=scale)
    return pack_scale(scale, offset, zero_or_one("round_mode", round_mode))


@operator(unsupported="inner_k_tiles")
def npu_convert_weight_to_int4pack(weight: Tensor, inner_k_tiles: int = 0) -> Tensor:
    """Integers from -8 to 7, packed eight to an int32 along the last axis."""
    weight = of_kind("weight", weight, frozenset({dtypes.int32}))
    require_rank("weight", weight.layout.spec, 2, 3)
    return pack_int4(weight)


@operator(writes="self", nullable="round_mode")
def npu_quant_scatter_(
    self: Tensor,
    indices: Tensor,
    updates: Tensor,
    quant_scales: Tensor,
    quant_zero_points: Tensor | None = None,
    axis: int = -2,
    quant_axis: int = -1,
    reduce: str = "update",
    dst_type: Any = None,
    round_mode: str = "rint",
) -> Tensor:
    """`scatter_update_` with updates / quant_scales + quant_zero_points, in the dtype of `self`."""
    require_choice("reduce", reduce, ("update", "none"))
    kinds = QUANTIZED - {dtypes.int32}
    dtype = dtype_argument("dst_type", dst_type, of_kind("self", target("self", self), kinds).dtype)
    y = cast(of_kind("updates", updates, beside=self), dtypes.float32)
    along = wrap_axis(quant_axis, y.shape, name="quant_axis")
    y = y / _along(y, "quant_scales", quant_scales, along)
    if quant_zero_points is not None:
        y = y + _along(y, "quant_zero_points", quant_zero_points, along)
    return scatter_update_(self, indices, quantized(y, dtype, round_mode), axis)


@operator(nullable="round_mode")
def npu_quant_scatter(
    self: Tensor,
    indices: Tensor,
    updates: Tensor,
    quant_scales: Tensor,
    quant_zero_points: Tensor | None = None,
    axis: int = -2,
    quant_axis: int = -1,
    reduce: str = "update",
    dst_type: Any = None,
    round_mode: str = "rint",
) -> Tensor:
    """`npu_quant_scatter_` of a copy."""
    settings = quant_zero_points, axis, quant_axis, reduce, dst_type, round_mode
    return npu_quant_scatter_(tensor(self).copy(), indices, updates, quant_scales, *settings)
