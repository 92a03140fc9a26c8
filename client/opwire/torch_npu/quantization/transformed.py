"""Quantisers of a GELU, of an RMS norm and of a rotation."""

from typing import Any

import opwire.array_api as xp
from opwire import nn
from opwire.array_api.arguments import require_choice
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.torch_npu.layers.normalization import over_gamma
from opwire.torch_npu.operands import among, of_kind, shaped, spread_over
from opwire.torch_npu.quantization.formats import dynamically, quantized, quantized_dtype
from opwire.torch_npu.signatures import operator
from opwire.torch_npu.type_codes import INT4, dtype_argument

__all__ = ["npu_gelu_quant", "npu_rms_norm_quant_v2", "npu_rotate_quant"]


@operator()
def npu_gelu_quant(
    self: Tensor,
    *,
    input_scale: Tensor | None = None,
    input_offset: Tensor | None = None,
    approximate: str = "none",
    quant_mode: str = "dynamic",
    dst_type: Any = None,
    round_mode: str = "rint",
) -> tuple[Tensor, Tensor | None]:
    """gelu(self) · `input_scale`, quantised row by row, and the rows' scales.

    Mode "static" adds `input_offset` and rounds. It has None for the scales.
    """
    require_choice("quant_mode", quant_mode, ("dynamic", "static"))
    dtype = dtype_argument("dst_type", dst_type, dtypes.int8, *dtypes.FLOAT8)
    y = nn.gelu(wide(of_kind("self", self)), approximate)  # type: ignore[arg-type]
    y = y if input_scale is None else y * spread_over(y, "input_scale", input_scale)
    if quant_mode == "dynamic":
        return dynamically(y, dtype, round_mode)
    if input_scale is None:
        raise ValueError('quant_mode is "static"; expected an input_scale')
    y = y if input_offset is None else y + spread_over(y, "input_offset", input_offset)
    return quantized(y, dtype, round_mode), None


@operator()
def npu_rms_norm_quant_v2(
    x: Tensor,
    gamma: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-06,
    div_mode: bool = True,
    dst_dtype: Any = None,
) -> tuple[Tensor, Tensor]:
    """`npu_rms_norm_quant`, and the reciprocal of each root. Without `div_mode`, it multiplies."""
    x = wide(of_kind("x", x))
    y, _, reciprocal = over_gamma(
        x,
        of_kind("gamma", gamma, beside=x).reshape(-1),
        None if beta is None else of_kind("beta", beta, beside=x).reshape(-1),
        epsilon,
    )
    y = (xp.divide if div_mode else xp.multiply)(y, spread_over(y, "scale", scale))
    y = y if offset is None else y + spread_over(y, "offset", offset)
    return quantized(y, quantized_dtype("dst_dtype", dst_dtype)), reciprocal


@operator(
    nullable="axis round_mode scale_alg dst_type_max transpose_y",
    unsupported="alpha scale_alg dst_type_max transpose_y",
)
def npu_rotate_quant(
    x: Tensor,
    rotation: Tensor,
    *,
    alpha: Tensor | None = None,
    dst_dtype: Any = None,
    axis: int = -1,
    round_mode: str = "rint",
    scale_alg: int = 0,
    dst_type_max: float = 0.0,
    transpose_y: bool = False,
) -> tuple[Tensor, Tensor]:
    """`npu_dynamic_quant` to int8 or int4, of each K features times a (K, K) matrix."""
    x, dtype = of_kind("x", x), dtype_argument("dst_dtype", dst_dtype, dtypes.int8, INT4)
    require_rank("x", x.layout.spec, 1)
    among("axis", axis, -1, x.ndim - 1)
    rotation = shaped("rotation", rotation, "K", "K", beside=x)
    size = len(rotation)
    if not size or rotation.shape[1] != size or x.shape[-1] % size:
        raise ValueError(
            f"rotation has shape {rotation.shape}; expected (K, K), where K divides {x.shape[-1]}"
        )
    turned = x.reshape(x.size // size, size) @ cast(rotation, x.dtype)
    return dynamically(turned.reshape(x.shape), dtype, round_mode)
