"""Products of floating-point matrices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import opwire.array_api as xp
from opwire import nn
from opwire.array_api.arguments import at_least, integers, require_choice
from opwire.array_api.functions.affine import product_plus
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.prims.layout import Shape
from opwire.torch_npu.operands import among, of_kind, shaped, spread_over
from opwire.torch_npu.products.scaling import product, requantized, rescaled
from opwire.torch_npu.signatures import operator
from opwire.torch_npu.type_codes import dtype_argument

__all__ = [
    "npu_bmmV2",
    "npu_fused_matmul",
    "npu_linear",
    "npu_transpose_batchmatmul",
    "npu_transpose_quant_batchmatmul",
]


def affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x · weight + bias, rounded once."""
    if bias is None:
        return cast(x @ weight, x.dtype)
    bias = shaped("bias", bias, weight.shape[1], beside=x)
    if x.dtype is weight.dtype is bias.dtype:
        return product_plus(x, weight, bias)
    return cast(wide(x) @ wide(weight) + cast(bias, dtypes.accumulator(x.dtype)), x.dtype)


@operator()
def npu_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input · weightᵀ + bias, for shapes (M, K), (N, K) and (N,)."""
    x = shaped("input", input, "M", "K")
    return affine(x, shaped("weight", weight, "N", x.shape[1], beside=x).T, bias)


@operator()
def npu_bmmV2(self: Tensor, mat2: Tensor, output_sizes: Sequence[int]) -> Tensor:  # noqa: N802
    """`matmul`, reshaped to `output_sizes` unless that is empty."""
    self = of_kind("self", self, dtypes.REAL)
    mat2 = of_kind("mat2", mat2, dtypes.REAL, beside=self)
    require_rank("self", self.layout.spec, 1)
    require_rank("mat2", mat2.layout.spec, 1)
    if mat2.shape[-min(mat2.ndim, 2)] != self.shape[-1]:
        raise ValueError(f"mat2 has shape {mat2.shape}; expected {self.shape[-1]} rows")
    product, shape = cast(self @ mat2, self.dtype), integers("output_sizes", output_sizes)
    if shape and math.prod(shape) != product.size:
        raise ValueError(f"output_sizes is {output_sizes}; expected {product.size} elements")
    return product.reshape(shape) if shape else product


_FUSED: dict[str, Callable[[Tensor], Tensor]] = {
    "": lambda y: y,
    "relu": nn.relu,
    "gelu_erf": nn.gelu,
    "gelu_tanh": lambda y: nn.gelu(y, "tanh"),
}


@operator()
def npu_fused_matmul(
    x1: Tensor,
    x2: Tensor,
    *,
    bias: Tensor | None = None,
    x3: Tensor | None = None,
    fused_op_type: str = "",
) -> Tensor:
    """x1 · x2 + bias, and then an activation, or "add" or "mul" with `x3`."""
    require_choice("fused_op_type", fused_op_type, (*_FUSED, "add", "mul"))
    x = of_kind("x1", x1)
    y = product(x, of_kind("x2", x2, beside=x), None)
    y = y if bias is None else y + spread_over(y, "bias", bias)
    if (x3 is None) != (fused_op_type in _FUSED):
        raise ValueError(
            f'fused_op_type is {fused_op_type!r}; expected x3 with "add" and "mul" alone'
        )
    if x3 is None:
        return cast(_FUSED[fused_op_type](y), x.dtype)
    return cast(
        (xp.add if fused_op_type == "add" else xp.multiply)(y, spread_over(y, "x3", x3)), x.dtype
    )


def _permuted(name: str, x: Tensor, perm: Sequence[int] | None, *allowed: Shape) -> Tensor:
    axes = allowed[0] if perm is None else integers(name, perm)
    if axes not in allowed:
        raise ValueError(f"{name} is {perm}; expected {' or '.join(str(list(x)) for x in allowed)}")
    return x.transpose(axes)


def _by_rows(y: Tensor, perm_y: Sequence[int] | None, parts: int) -> Tensor:
    """(B, M, N) products as (M, B, N), or cut along B into (parts, M, the rest)."""
    y = _permuted("perm_y", y, perm_y, (1, 0, 2))
    rows, batch, columns = y.shape
    if batch % at_least(1, "batch_split_factor", parts):
        raise ValueError(f"batch_split_factor is {parts}; expected a divisor of {batch}")
    return (
        y if parts == 1 else y.reshape(rows, parts, batch // parts * columns).transpose(1, 0, 2)
    ).copy()


@operator(nullable="batch_split_factor", unsupported="bias")
def npu_transpose_batchmatmul(
    input: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    perm_x1: Sequence[int] | None = None,
    perm_x2: Sequence[int] | None = None,
    perm_y: Sequence[int] | None = None,
    batch_split_factor: int = 1,
) -> Tensor:
    """A batch of products of permuted operands, as (M, B, N); with `scale`, int8 (M, 1, B · N)."""
    x = _permuted("perm_x1", shaped("input", input, "A", "B", "K"), perm_x1, (0, 1, 2), (1, 0, 2))
    weight = _permuted(
        "perm_x2",
        shaped("weight", weight, len(x), "K", "N", beside=x),
        perm_x2,
        (0, 1, 2),
        (0, 2, 1),
    )
    y = _by_rows(product(x, weight, None, widens=scale is not None), perm_y, batch_split_factor)
    if scale is None:
        return y
    among("batch_split_factor", batch_split_factor, 1)
    y = rescaled(
        y.reshape(len(y), 1, len(x) * y.shape[2]), None, ("scale", scale), ("", None), None
    )
    return requantized(y, None, "scale", scale)


@operator(nullable="batch_split_factor", unsupported="bias group_sizes x1_dtype x2_dtype")
def npu_transpose_quant_batchmatmul(
    x1: Tensor,
    x2: Tensor,
    dtype: Any,
    *,
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    group_sizes: Sequence[int] | None = None,
    perm_x1: Sequence[int] | None = None,
    perm_x2: Sequence[int] | None = None,
    perm_y: Sequence[int] | None = None,
    batch_split_factor: int = 1,
    x1_dtype: Any = None,
    x2_dtype: Any = None,
) -> Tensor:
    """`npu_transpose_batchmatmul` of 8-bit floats, with a scale for each row and each column."""
    x = _permuted(
        "perm_x1", shaped("x1", x1, "M", "B", "K", kinds=dtypes.FLOAT8), perm_x1, (1, 0, 2)
    )
    weight = _permuted(
        "perm_x2",
        shaped("x2", x2, len(x), "K", "N", kinds=dtypes.FLOAT8, beside=x),
        perm_x2,
        (0, 1, 2),
        (0, 2, 1),
    )
    y = rescaled(
        product(x, weight, None), None, ("x2_scale", x2_scale), ("x1_scale", x1_scale), None
    )
    return _by_rows(
        cast(y, dtype_argument("dtype", dtype, dtypes.float16, dtypes.bfloat16)),
        perm_y,
        batch_split_factor,
    )
