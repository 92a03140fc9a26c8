"""Grouped products, fused with what comes before and after them in a layer of experts."""

from collections.abc import Callable, Sequence
from typing import Any

import opwire.array_api as xp
from opwire import nn, prims
from opwire.array_api.arguments import at_least, real, require_choice
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, tensor, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.prims.dtypes import DType
from opwire.torch_npu.groups import ENDS, SIZES, Groups, for_rows
from opwire.torch_npu.layers.activations import fast_gelu, halves, swiglu
from opwire.torch_npu.operands import (
    among,
    as_rows,
    indices_of,
    nothing,
    of_kind,
    shaped,
    spread_over,
    tensor_list,
    wide_as,
    zero_or_one,
)
from opwire.torch_npu.products.grouped import Layer
from opwire.torch_npu.quantization.formats import (
    LARGEST,
    QUANTIZED,
    divided,
    dynamically,
    magnitudes,
    quantized,
    quantized_dtype,
)
from opwire.torch_npu.signatures import operator
from opwire.torch_npu.type_codes import dtype_argument

__all__ = [
    "npu_ffn",
    "npu_grouped_matmul_finalize_routing",
    "npu_grouped_matmul_swiglu_quant",
    "npu_grouped_matmul_swiglu_quant_v2",
    "npu_quant_grouped_matmul_dequant",
    "npu_quant_matmul_dequant",
]

_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": nn.relu,
    "gelu": nn.gelu,
    "silu": nn.silu,
    "fastgelu": fast_gelu,
}
_GATED = {"reglu": "relu", "geglu": "gelu", "swiglu": "silu"}
_WEIGHTS = QUANTIZED | dtypes.FLOATING


def _layer(name: str, weight: Tensor, *others: Tensor | None) -> Layer:
    weight = of_kind(name, weight, _WEIGHTS)
    return Layer(weight, *[None if x is None else tensor(x, weight) for x in others])


@operator()
def npu_ffn(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    activation: str,
    *,
    expert_tokens: Sequence[int] | None = None,
    expert_tokens_index: Sequence[int] | None = None,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    deq_scale1: Tensor | None = None,
    deq_scale2: Tensor | None = None,
    antiquant_scale1: Tensor | None = None,
    antiquant_scale2: Tensor | None = None,
    antiquant_offset1: Tensor | None = None,
    antiquant_offset2: Tensor | None = None,
    inner_precise: int | None = None,
    output_dtype: Any = None,
) -> Tensor:
    """activation(x · weight1 + bias1) · weight2 + bias2, for one expert or for groups of rows.

    `expert_tokens` has the groups' sizes, or `expert_tokens_index` their ends. For int8 `x`,
    `scale` and `offset` quantise the activations. Sums are float32 whatever `inner_precise` is.
    """
    require_choice("activation", activation, (*_PLAIN, *_GATED))
    zero_or_one("inner_precise", inner_precise or 0)
    x = of_kind("x", x, dtypes.FLOATING | {dtypes.int8})
    require_rank("x", x.layout.spec, 2)
    rows, groups = as_rows(x), None
    first = _layer("weight1", weight1, bias1, deq_scale1, None, antiquant_scale1, antiquant_offset1)
    second = _layer(
        "weight2", weight2, bias2, deq_scale2, None, antiquant_scale2, antiquant_offset2
    )
    if expert_tokens is not None and expert_tokens_index is not None:
        raise ValueError("got both expert_tokens and expert_tokens_index; expected one at most")
    for name, listed, kind in (
        ("expert_tokens", expert_tokens, SIZES),
        ("expert_tokens_index", expert_tokens_index, ENDS),
    ):
        groups = (
            groups if listed is None else Groups.of(name, listed, kind, rows, len(first.weight))
        )
    require_rank("weight1", first.weight.layout.spec, *[2 if groups is None else 3] * 2)
    is_quantized = x.dtype is dtypes.int8
    if is_quantized != (scale is not None) or (offset is not None and not is_quantized):
        raise ValueError(
            f"x has dtype {x.dtype}; expected scale and offset with int8, and only then"
        )
    dtype = dtype_argument(
        "output_dtype",
        output_dtype,
        *((dtypes.float16, dtypes.bfloat16) if is_quantized else (x.dtype,)),
    )
    hidden = first.apply(rows, groups)
    if activation in _GATED:
        gate, value = halves("weight1", hidden)
        hidden = _PLAIN[_GATED[activation]](gate) * value
    else:
        # Ascend keeps the first product in 16 bits, which decides how the activations are rounded.
        hidden = _PLAIN[activation](cast(hidden, dtype) if is_quantized else hidden)
    if scale is not None:
        hidden = hidden * for_rows(hidden, "scale", scale, groups)
        hidden = quantized(
            hidden if offset is None else hidden + for_rows(hidden, "offset", offset, groups),
            x.dtype,
        )
    y = second.apply(cast(hidden, x.dtype), groups, widens=False)
    return cast(y, dtype).reshape(*x.shape[:-1], y.shape[1])


def _swiglu_quantized(
    x: Tensor,
    layer: Layer,
    x_scale: Tensor,
    group_list: Tensor,
    kind: int,
    smooth_scale: Tensor | None,
    dtype: DType,
) -> tuple[Tensor, Tensor]:
    x = shaped("x", x, "M", "K", kinds=QUANTIZED)
    groups = Groups.of("group_list", group_list, kind, x, len(layer.weight))
    y = swiglu("weight", layer.apply(x, groups, x_scale), True)
    return dynamically(
        y if smooth_scale is None else y * for_rows(y, "smooth_scale", smooth_scale, groups), dtype
    )


@operator(unsupported="offset")
def npu_grouped_matmul_swiglu_quant(
    x: Tensor,
    weight: Tensor,
    group_list: Tensor,
    weight_scale: Tensor,
    x_scale: Tensor,
    *,
    bias: Tensor | None = None,
    offset: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`npu_dynamic_quant` of the SwiGLU of a scaled grouped product, and an offset of 0."""
    y, scale = _swiglu_quantized(
        x,
        _layer("weight", weight, bias, weight_scale),
        x_scale,
        group_list,
        ENDS,
        None,
        dtypes.int8,
    )
    return y, scale, nothing(y, shape=())


@operator(
    nullable="dequant_mode dequant_dtype quant_mode quant_dtype group_list_type",
    unsupported="bias quant_mode x_dtype weight_dtype weight_scale_dtype x_scale_dtype",
)
def npu_grouped_matmul_swiglu_quant_v2(
    x: Tensor,
    weight: Sequence[Tensor],
    weight_scale: Sequence[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    *,
    smooth_scale: Tensor | None = None,
    weight_assist_matrix: Sequence[Tensor] | None = None,
    bias: Tensor | None = None,
    dequant_mode: int = 0,
    dequant_dtype: Any = 0,
    quant_mode: int = 0,
    quant_dtype: Any = 1,
    group_list_type: int = 0,
    tuning_config: Sequence[int] | None = None,
    x_dtype: Any = None,
    weight_dtype: Any = None,
    weight_scale_dtype: Any = None,
    x_scale_dtype: Any = None,
) -> tuple[Tensor, Tensor]:
    """`npu_grouped_matmul_swiglu_quant`, for lists of weights and with smoothing.

    The shape of `weight_scale` says what `dequant_mode` does. The arithmetic is float32.
    """
    zero_or_one("dequant_mode", dequant_mode)
    if dequant_dtype not in (0, None):
        dtype_argument("dequant_dtype", dequant_dtype, dtypes.float32, *dtypes.HALF)
    named = {
        "weight": weight,
        "weight_assist_matrix": weight_assist_matrix,
        "weight_scale": weight_scale,
    }
    lists = [
        None if not values else tensor_list(name, values, dtypes.REAL | dtypes.FLOAT8)
        for name, values in named.items()
    ]
    stacks: list[Any] = [
        listed and (listed[0] if len(listed) == 1 else xp.stack(listed)) for listed in lists
    ]
    kind, dtype = (
        among("group_list_type", group_list_type, ENDS, SIZES),
        quantized_dtype("quant_dtype", quant_dtype),
    )
    return _swiglu_quantized(
        x, _layer("weight", *stacks), x_scale, group_list, kind, smooth_scale, dtype
    )


@operator(
    nullable="shared_input_weight shared_input_offset output_bs group_list_type",
    unsupported="x_dtype w_dtype scale_dtype pertoken_scale_dtype",
)
def npu_grouped_matmul_finalize_routing(
    x: Tensor,
    w: Tensor,
    group_list: Tensor,
    *,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    shared_input: Tensor | None = None,
    logit: Tensor | None = None,
    row_index: Tensor | None = None,
    dtype: Any = None,
    shared_input_weight: float = 1.0,
    shared_input_offset: int = 0,
    output_bs: int = 0,
    group_list_type: int = 1,
    tuning_config: Sequence[int] | None = None,
    x_dtype: Any = None,
    w_dtype: Any = None,
    scale_dtype: Any = None,
    pertoken_scale_dtype: Any = None,
) -> Tensor:
    """A scaled grouped product whose rows, times `logit`, are summed into the rows `row_index`.

    The result is float32, with `output_bs` rows. `shared_input` is added from its offset on.
    """
    dtype_argument("dtype", dtype, dtypes.float32)
    x, layer = shaped("x", x, "M", "K", kinds=QUANTIZED), _layer("w", w, bias, scale, offset)
    if (
        layer.scale is not None
        and layer.scale.shape[1:-1] == (1,)
        and layer.weight.dtype is not dtypes.int32
    ):
        layer = layer._replace(scale=layer.scale[:, 0])
    groups = Groups.of(
        "group_list",
        group_list,
        among("group_list_type", group_list_type, ENDS, SIZES),
        x,
        len(layer.weight),
    )
    y = cast(layer.apply(x, groups, pertoken_scale), dtypes.float32)
    y = y if logit is None else y * wide_as(y, "logit", logit, len(y))[:, None]
    rows = at_least(0, "output_bs", output_bs) or len(y)
    result = nothing(y, shape=(rows, y.shape[1]))
    if shared_input is not None:
        shared = wide_as(y, "shared_input", shared_input, "rows", y.shape[1]) * real(
            "shared_input_weight", shared_input_weight
        )
        if (start := at_least(0, "shared_input_offset", shared_input_offset)) + len(shared) > rows:
            raise ValueError(
                f"shared_input_offset is {start}; expected {len(shared)} rows from it within {rows}"
            )
        result = xp.pad(shared, [(start, rows - start - len(shared)), (0, 0)])
    places = (
        xp.arange(len(y), device=y.device)
        if row_index is None
        else indices_of("row_index", row_index, len(y), beside=y)
    )
    return xp.scatter(result, bind(prims.checked_ids, places, count=rows), y, mode="add")


def _quantize_and_multiply(
    x: Tensor,
    weight: Tensor,
    groups: Groups | None,
    weight_scale: Tensor,
    bias: Tensor | None,
    x_scale: Tensor | None,
    smooth_scale: Tensor | None,
    quant_mode: str,
) -> Tensor:
    require_choice("quant_mode", quant_mode, ("pertoken", "pertensor"))
    y = (
        wide(x)
        if smooth_scale is None
        else wide(x) * spread_over(wide(x), "smooth_scale", smooth_scale)
    )
    if x_scale is not None:
        scale = spread_over(y, "x_scale", tensor(x_scale, x).reshape(-1, 1))
    else:
        scale = magnitudes(y, -1 if quant_mode == "pertoken" else (0, 1)) / LARGEST[dtypes.int8]
    layer = _layer(
        "quantized_weight",
        of_kind("quantized_weight", weight, frozenset({dtypes.int8})).mT,
        bias,
        weight_scale,
    )
    return cast(layer.apply(quantized(divided(y, scale), dtypes.int8), groups, scale), x.dtype)


@operator(nullable="quant_mode", unsupported="x_offset")
def npu_quant_matmul_dequant(
    x: Tensor,
    quantized_weight: Tensor,
    weight_scale: Tensor,
    *,
    bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    x_offset: Tensor | None = None,
    smooth_scale: Tensor | None = None,
    quant_mode: str = "pertoken",
) -> Tensor:
    """Quantise `x` to int8, multiply it by the transpose of an (N, K) weight, and scale it back."""
    return _quantize_and_multiply(
        shaped("x", x, "M", "K"),
        quantized_weight,
        None,
        weight_scale,
        bias,
        x_scale,
        smooth_scale,
        quant_mode,
    )


@operator(nullable="quant_mode", unsupported="x_offset")
def npu_quant_grouped_matmul_dequant(
    x: Tensor,
    quantized_weight: Tensor,
    weight_scale: Tensor,
    group_list: Tensor,
    *,
    bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    x_offset: Tensor | None = None,
    smooth_scale: Tensor | None = None,
    quant_mode: str = "pertoken",
) -> Tensor:
    """`npu_quant_matmul_dequant` for groups of rows, which end where `group_list` says."""
    x = shaped("x", x, "M", "K")
    groups = Groups.of("group_list", group_list, ENDS, x)
    return _quantize_and_multiply(
        x, quantized_weight, groups, weight_scale, bias, x_scale, smooth_scale, quant_mode
    )
