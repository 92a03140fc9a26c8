"""Delayed scaling to 8-bit floats: an earlier step's scale is applied, and this step's measured."""

from typing import Any

import opwire.array_api as xp
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.torch_npu.groups import ENDS, Groups
from opwire.torch_npu.operands import nothing, of_kind, wide_as
from opwire.torch_npu.quantization.formats import magnitudes, quantized
from opwire.torch_npu.signatures import operator
from opwire.torch_npu.type_codes import dtype_argument, float8_e5m2

__all__ = ["npu_quant_max"]


@operator()
def npu_quant_max(
    x: Tensor,
    scale: Tensor,
    *,
    round_mode: str = "rint",
    dst_dtype: Any = float8_e5m2,
    group_list: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """x · scale as an 8-bit float, and the largest magnitude in `x`.

    With `group_list`, the ends of groups along axis 0, each group has its own of both.
    """
    x = of_kind("x", x)
    require_rank("x", x.layout.spec, 1)
    dtype = dtype_argument("dst_dtype", dst_dtype, dtypes.float8_e5m2, dtypes.float8_e4m3fn)
    y = cast(x, dtypes.float32)
    groups = None if group_list is None else Groups.of("group_list", group_list, ENDS, x)
    count = 1 if groups is None else groups.ends.size
    factor = wide_as(y, "scale", scale, count)
    if groups is None or count == 1:
        largest = magnitudes(y, tuple(range(x.ndim))).reshape(1)
    else:
        by_rows = magnitudes(y[..., None], tuple(range(1, x.ndim + 1))).reshape(len(x))
        largest = xp.scatter(nothing(x, shape=(count + 1,)), groups.owners(), by_rows, mode="max")
        factor = groups.per_row("scale", factor.reshape(count, *[1] * (x.ndim - 1)))
    return quantized(y * factor, dtype, round_mode), cast(largest[:count], x.dtype)
