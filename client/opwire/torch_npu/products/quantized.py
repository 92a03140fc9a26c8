"""Products of quantised matrices."""

from collections.abc import Sequence
from typing import Any

import opwire.array_api as xp
from opwire import nn
from opwire.array_api.arguments import at_least, require_choice
from opwire.array_api.promotion import cast, tensor, wide
from opwire.array_api.tensor import Tensor
from opwire.nn.quantized import reinterpreted
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.prims.dtypes import DType
from opwire.torch_npu.operands import integer_list, of_kind, shaped, spread_over, zero_or_one
from opwire.torch_npu.products.matmul import affine
from opwire.torch_npu.products.scaling import (
    dequantized,
    int8_by_int4,
    product,
    requantized,
    rescaled,
    unpacked_weight,
)
from opwire.torch_npu.quantization.formats import (
    QUANTIZED,
    converted,
    unpack_int4,
    unpack_scale,
)
from opwire.torch_npu.signatures import operator
from opwire.torch_npu.type_codes import dtype_argument

__all__ = [
    "npu_quant_matmul",
    "npu_quant_matmul_gelu",
    "npu_quant_matmul_reduce_sum",
    "npu_weight_quant_batchmatmul",
]

_RESULTS = (dtypes.int8, dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.int32)


def _operands(x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    x1 = of_kind("x1", x1, QUANTIZED)
    require_rank("x1", x1.layout.spec, 2)
    x1 = unpack_int4(x1) if x1.dtype is dtypes.int32 else x1
    return x1, unpacked_weight("x2", of_kind("x2", x2, QUANTIZED, beside=x1), x1.shape[-1])


def _by_blocks(name: str, x: Tensor, scale: Tensor, rows: int, columns: int) -> Tensor:
    """`x` times the scale of each of its blocks. A size of 0 is found from the shapes."""
    scale = unpack_scale(name, scale, x)[0]
    require_rank(name, scale.layout.spec, 2)
    for axis, given in ((-2, rows), (-1, columns)):
        size = given or -(-x.shape[axis] // max(scale.shape[axis], 1))
        if scale.shape[axis] != -(-x.shape[axis] // size):
            raise ValueError(
                f"{name} has shape {scale.shape}; expected one for each block of {x.shape}"
            )
        scale = xp.take(scale, xp.arange(x.shape[axis], device=x.device) // size, axis)
    return converted(x) * scale


@operator(unsupported="x1_dtype x2_dtype pertoken_scale_dtype scale_dtype y_scale")
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: Any = None,
    x1_dtype: Any = None,
    x2_dtype: Any = None,
    pertoken_scale_dtype: Any = None,
    scale_dtype: Any = None,
    group_sizes: Sequence[int] | None = None,
    y_scale: Tensor | None = None,
) -> Tensor:
    """(x1 · x2 + bias) · scale · pertoken_scale + offset, with an integer product exact.

    The matrices are int8, 8-bit floats, or int4 packed into int32. A floating-point bias is added
    after the scaling. The result is int8 unless told otherwise. Scales with two axes are for
    blocks of `group_sizes`, which is (M, N, K).
    """
    mixed = tensor(x1).dtype is dtypes.int8 and tensor(x2).dtype is dtypes.int32
    (x1, x2), wanted = _operands(x1, x2), dtype_argument("output_dtype", output_dtype, *_RESULTS)
    rows, columns, depth = integer_list("group_sizes", group_sizes or (0, 0, 0), 3, least=0)
    scale, by_row = tensor(scale, x1), ("pertoken_scale", pertoken_scale)
    if mixed:
        y, offset = int8_by_int4(x1, x2, None, ("scale", scale), ("offset", offset)), None
        y = rescaled(y, None, ("", None), by_row, bias)
    elif scale.ndim > 1 and scale.shape[-2:] != (1, x2.shape[-1]):
        left = converted(x1)
        if pertoken_scale is not None:
            factor = tensor(pertoken_scale, x1)
            left = _by_blocks(
                "pertoken_scale",
                x1,
                factor[:, None] if factor.ndim == 1 else factor,
                rows,
                depth if factor.shape[1:] > (1,) else 0,
            )
        y = rescaled(
            left
            @ _by_blocks(
                "scale", x2, scale, depth, columns or (1 if scale.shape[-1] == x2.shape[-1] else 0)
            ),
            None,
            ("", None),
            ("", None),
            bias,
        )
    elif wanted is dtypes.int32:
        # The vendor asks for a scale here too, and does not apply it.
        for name, given in (by_row, ("offset", offset)):
            if given is not None:
                raise ValueError(f"{name} is not supported with an int32 result; expected None")
        sums = of_kind("the product", product(x1, x2, None), frozenset({wanted}))
        return (
            sums
            if bias is None
            else sums + spread_over(sums, "bias", of_kind("bias", bias, frozenset({wanted})))
        )
    else:
        y = rescaled(product(x1, x2, None), None, ("scale", scale), by_row, bias)
    y = y if offset is None else y + spread_over(y, "offset", offset)
    return requantized(y, None, "scale", scale) if wanted is dtypes.int8 else cast(y, wanted)


@operator(nullable="approximate")
def npu_quant_matmul_gelu(
    x1: Tensor,
    x2: Tensor,
    x1_scale: Tensor,
    x2_scale: Tensor,
    *,
    bias: Tensor | None = None,
    approximate: str = "gelu_erf",
) -> Tensor:
    """The GELU of `npu_quant_matmul`, in bfloat16 if `x2_scale` is, and otherwise in float16."""
    require_choice("approximate", approximate, ("gelu_erf", "gelu_tanh"))
    y = rescaled(
        product(*_operands(x1, x2), None),
        None,
        ("x2_scale", x2_scale),
        ("x1_scale", x1_scale),
        bias,
    )
    return cast(nn.gelu(y, "tanh" if approximate == "gelu_tanh" else "none"), half_like(x2_scale))


def half_like(scale: Tensor | None) -> DType:
    """The dtype of a scaled product for which the caller names none."""
    return (
        dtypes.bfloat16
        if scale is not None and tensor(scale).dtype is dtypes.bfloat16
        else dtypes.float16
    )


@operator()
def npu_quant_matmul_reduce_sum(
    x1: Tensor, x2: Tensor, *, x1_scale: Tensor | None = None, x2_scale: Tensor | None = None
) -> Tensor:
    """The sum over a batch of scaled int8 products, as bfloat16. `x1_scale` is (B, M)."""
    x1, x2 = _operands(x1, x2)
    require_rank("x1", x1.layout.spec, 3, 3)
    by_row = (
        None
        if x1_scale is None
        else shaped("x1_scale", x1_scale, *x1.shape[:2], beside=x1)[..., None]
    )
    y = rescaled(product(x1, x2, None), None, ("x2_scale", x2_scale), ("x1_scale", by_row), None)
    return cast(xp.sum(y, 0), dtypes.bfloat16)


def _by_outputs(name: str, value: Tensor, x: Tensor, columns: int, runs: int) -> Tensor:
    """A scale or an offset as `nn.quantized_linear` takes it."""
    factor = of_kind(name, value, beside=x)
    if factor.size == 1:
        return xp.broadcast_to(factor.reshape(1, 1), (columns, runs))
    return shaped(name, factor[None] if factor.ndim == 1 else factor, runs, columns).T


@operator(unsupported="weight_dtype")
def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
    weight_dtype: Any = None,
) -> Tensor:
    """x · ((weight + antiquant_offset) · antiquant_scale) + bias, for an int8 or int4 weight.

    With `antiquant_group_size`, so many rows of the weight share a row of scales. With
    `quant_scale`, the result is scaled by it, shifted by `quant_offset`, and rounded to int8.
    """
    zero_or_one("inner_precise", inner_precise)
    x = of_kind("x", x)
    require_rank("x", x.layout.spec, 2)
    weight, depth = shaped("weight", weight, "K", "N", kinds=QUANTIZED, beside=x), x.shape[-1]
    size = at_least(0, "antiquant_group_size", antiquant_group_size) or max(depth, 1)
    is_packed, along_rows = weight.dtype is dtypes.int32, len(weight) == depth
    if not along_rows and not (is_packed and 8 * len(weight) == depth):
        raise ValueError(f"weight has shape {weight.shape}; expected {depth} rows")
    columns = weight.shape[1] * (8 if is_packed and along_rows else 1)
    scales = _by_outputs("antiquant_scale", antiquant_scale, x, columns, -(-depth // size))
    zeros = (
        None
        if antiquant_offset is None
        else -_by_outputs("antiquant_offset", antiquant_offset, x, *scales.shape)
    )
    bias = None if bias is None else shaped("bias", tensor(bias, x).reshape(-1), columns)
    left = x if quant_scale is None else wide(x)
    if weight.dtype in dtypes.FLOAT8:
        y = affine(
            left,
            dequantized(
                weight,
                ("antiquant_scale", scales.T),
                ("antiquant_offset", antiquant_offset),
                left.dtype,
            ),
            bias,
        )
    else:
        stored = weight.T
        if is_packed:
            stored = (
                reinterpreted(weight, dtypes.int8).T
                if along_rows
                else reinterpreted(stored, dtypes.int8)
            )
        y = nn.quantized_linear(
            left, stored, scales, zeros, bias, bits=4 if is_packed else 8, group_size=size
        )
    if quant_scale is None:
        if quant_offset is not None:
            raise ValueError("got quant_offset without quant_scale; expected both, or the scale")
        return y
    y = rescaled(y, None, ("quant_scale", quant_scale), ("", None), None)
    y = y if quant_offset is None else y + spread_over(y, "quant_offset", quant_offset)
    return requantized(y, None, "quant_scale", quant_scale)
