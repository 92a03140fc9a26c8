"""Norms and gated activations whose results are quantised."""

from collections.abc import Sequence
from typing import Any

from opwire.array_api.arguments import real
from opwire.array_api.promotion import cast, scalar, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.prims.dtypes import DType
from opwire.torch_npu.groups import ENDS, SIZES, Groups, for_rows
from opwire.torch_npu.layers.activations import clipped_swiglu, swiglu
from opwire.torch_npu.layers.normalization import over_gamma
from opwire.torch_npu.operands import (
    among,
    as_rows,
    nothing,
    of_kind,
    shaped,
    spread_over,
    zero_or_one,
)
from opwire.torch_npu.products.scaling import rescaled
from opwire.torch_npu.quantization.formats import (
    LARGEST,
    ROUND_MODES,
    divided,
    dynamically,
    magnitudes,
    quantized,
    quantized_dtype,
)
from opwire.torch_npu.signatures import operator
from opwire.torch_npu.type_codes import INT4, dtype_argument

__all__ = [
    "npu_add_rms_norm_dynamic_quant",
    "npu_add_rms_norm_quant",
    "npu_dequant_swiglu_quant",
    "npu_rms_norm_quant",
    "npu_swiglu_quant",
]


def _wide_sum(x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    """x1 + x2 before it is rounded, and after."""
    x1 = of_kind("x1", x1)
    x2 = shaped("x2", x2, *x1.shape, kinds=frozenset({x1.dtype}), beside=x1)
    exact = wide(x1) + wide(x2)
    return exact, cast(exact, x1.dtype)


def _statically(
    y: Tensor, scale: tuple[str, Any], offset: tuple[str, Any], divides: bool, dtype: DType
) -> Tensor:
    if scale[1] is not None:
        y = y / spread_over(y, *scale) if divides else y * spread_over(y, *scale)
    return quantized(y if offset[1] is None else y + spread_over(y, *offset), dtype)


@operator()
def npu_rms_norm_quant(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    scale: Tensor,
    offset: Tensor,
    epsilon: float = 1e-06,
    *,
    dst_dtype: Any = None,
) -> Tensor:
    """(rms_norm(x) · gamma + beta) / scale + offset, as int8 unless told otherwise."""
    x = wide(of_kind("x", x))
    gamma, beta = (
        of_kind(name, y, beside=x).reshape(-1) for name, y in (("gamma", gamma), ("beta", beta))
    )
    y = over_gamma(x, gamma, beta, epsilon)[0]
    return _statically(
        y, ("scale", scale), ("offset", offset), True, quantized_dtype("dst_dtype", dst_dtype)
    )


@operator(unsupported="axis")
def npu_add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None,
    beta: Tensor | None = None,
    scales2: Tensor | None = None,
    zero_points2: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-06,
    div_mode: bool = True,
    dst_type: Any = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The RMS norm of x1 + x2, quantised by each pair of scales and zero points; and the sum."""
    (exact, x), dtype = _wide_sum(x1, x2), quantized_dtype("dst_type", dst_type)
    y = over_gamma(exact, gamma, beta, epsilon)[0]
    first = _statically(y, ("scales1", scales1), ("zero_points1", zero_points1), div_mode, dtype)
    return (
        first,
        _statically(y, ("scales2", scales2), ("zero_points2", zero_points2), div_mode, dtype),
        x,
    )


@operator()
def npu_add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    *,
    smooth_scale1: Tensor | None = None,
    smooth_scale2: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-06,
    output_mask: Sequence[bool] | None = None,
    y_dtype: Any = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`npu_dynamic_quant` of the RMS norm of x1 + x2, twice: y1, y2, the sum, and their scales.

    `output_mask` says which of the two are wanted. By default the second is, if it is smoothed.
    """
    (exact, x), dtype = _wide_sum(x1, x2), quantized_dtype("y_dtype", y_dtype)
    y = over_gamma(exact, gamma, beta, epsilon)[0]
    wanted = output_mask or (True, smooth_scale2 is not None)
    if len(wanted) != 2:
        raise ValueError(f"output_mask is {output_mask}; expected two booleans")

    def result(number: int, smoothing: Tensor | None) -> tuple[Tensor, Tensor]:
        if not wanted[number - 1]:
            return nothing(x, dtypes.int8, ()), nothing(x, shape=())
        return dynamically(
            y if smoothing is None else y * spread_over(y, f"smooth_scale{number}", smoothing),
            dtype,
        )

    (first, first_scale), (second, second_scale) = (
        result(1, smooth_scale1),
        result(2, smooth_scale2),
    )
    return first, second, x, first_scale, second_scale


@operator()
def npu_swiglu_quant(
    x: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    offsets: Tensor | None = None,
    group_index: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    group_list_type: int = 0,
    dst_type: Any = None,
) -> tuple[Tensor, Tensor]:
    """SwiGLU times `smooth_scales`, quantised with `offsets` in mode 0, or row by row in mode 1.

    Mode 1 also gives what each row was multiplied by: 1 / the scale of `npu_dynamic_quant`.
    """
    x, dtype = of_kind("x", x), dtype_argument("dst_type", dst_type, dtypes.int8, INT4)
    y = cast(as_rows(swiglu("x", x, activate_left)), dtypes.float32)
    kind = among("group_list_type", group_list_type, ENDS, SIZES)
    groups = None if group_index is None else Groups.of("group_index", group_index, kind, y)
    y = y if smooth_scales is None else y * for_rows(y, "smooth_scales", smooth_scales, groups)
    if zero_or_one("quant_mode", quant_mode):
        factor = divided(scalar(LARGEST[dtype], y.dtype), magnitudes(y))
        y, factor = y * factor, factor.reshape(x.shape[:-1])
    else:
        y = y if offsets is None else y + for_rows(y, "offsets", offsets, groups)
        factor = nothing(x, shape=x.shape[:-1])
    return quantized(y.reshape(*x.shape[:-1], y.shape[1]), dtype), factor


@operator()
def npu_dequant_swiglu_quant(
    x: Tensor,
    *,
    weight_scale: Tensor | None = None,
    activation_scale: Tensor | None = None,
    bias: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    group_index: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    dst_type: Any = None,
    round_mode: int | None = None,
    activate_dim: int | None = None,
    swiglu_mode: int = 0,
    clamp_limit: float = 7.0,
    glu_alpha: float = 1.702,
    glu_bias: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Scale the sums of an int8 product, apply SwiGLU and quantise: the result, and rows' scales.

    Mode 0 divides by `quant_scale` and adds `quant_offset`. Mode 1 multiplies by it, and finds each
    row's scale. `group_index` has sizes. `swiglu_mode` 1 and 2 are `npu_clipped_swiglu`, with
    alternating features and with halves.
    """
    x, dtype = (
        of_kind("x", x, dtypes.FLOATING | {dtypes.int32}),
        quantized_dtype("dst_type", dst_type),
    )
    require_rank("x", x.layout.spec, 2)
    among("activate_dim", -1 if activate_dim is None else activate_dim, -1, x.ndim - 1)
    rounding = ROUND_MODES[among("round_mode", round_mode or 0, *range(len(ROUND_MODES)))]
    groups = (
        None if group_index is None else Groups.of("group_index", group_index, SIZES, as_rows(x))
    )
    y = rescaled(
        as_rows(x),
        groups,
        ("weight_scale", weight_scale),
        ("activation_scale", activation_scale),
        bias,
    )
    if mode := among("swiglu_mode", swiglu_mode, 0, 1, 2):
        y = clipped_swiglu(
            y,
            -1,
            mode == 1,
            real("glu_alpha", glu_alpha),
            real("clamp_limit", clamp_limit),
            real("glu_bias", glu_bias),
        )
    else:
        y = swiglu("x", y, activate_left)
    factor = None if quant_scale is None else for_rows(y, "quant_scale", quant_scale, groups)
    shape = (*x.shape[:-1], y.shape[1])
    if zero_or_one("quant_mode", quant_mode):
        return dynamically((y if factor is None else y * factor).reshape(shape), dtype, rounding)
    y = y if factor is None else divided(y, factor)
    y = y if quant_offset is None else y + for_rows(y, "quant_offset", quant_offset, groups)
    return quantized(y.reshape(shape), dtype, rounding), nothing(x, shape=shape[:-1])
