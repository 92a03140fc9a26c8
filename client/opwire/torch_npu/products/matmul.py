"""Matrix products, and the routing of tokens to the experts of a grouped one."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import opwire.array_api as xp
from opwire.array_api.arguments import integer, integers
from opwire.array_api.catalog import api
from opwire.array_api.functions.affine import product_plus
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.torch_npu.operands import of_kind, only_defaults, shaped, zero_or_one

__all__ = [
    "npu_bmmV2",
    "npu_grouped_matmul",
    "npu_linear",
    "npu_moe_token_permute",
    "npu_moe_token_unpermute",
]


def _affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x · weight + bias, rounded once."""
    if bias is None:
        return cast(x @ weight, x.dtype)
    bias = shaped("bias", bias, weight.shape[1], beside=x)
    if x.dtype is weight.dtype is bias.dtype:
        return product_plus(x, weight, bias)
    return cast(wide(x) @ wide(weight) + cast(bias, dtypes.accumulator(x.dtype)), x.dtype)


@api("torch_npu")
def npu_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input · weightᵀ + bias, for shapes (M, K), (N, K) and (N,)."""
    x = shaped("input", input, "M", "K")
    return _affine(x, shaped("weight", weight, "N", x.shape[1], beside=x).T, bias)


@api("torch_npu")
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


def _per_group(name: str, values: Sequence[Tensor], rank: int) -> list[Tensor]:
    """A list with a tensor of `rank` axes for each group, or with one stack of them."""
    if not isinstance(values, list | tuple) or not values:
        raise TypeError(f"{name} is an empty list or no list; expected a list of tensors")
    tensors = [of_kind(name, x) for x in values]
    stacked = len(tensors) == 1 and tensors[0].ndim == rank + 1
    return list(xp.unstack(tensors[0])) if stacked else tensors


def _group_ends(group_list: Tensor | Sequence[int], holds_sizes: bool, rows: int) -> list[int]:
    listed = group_list.tolist() if isinstance(group_list, Tensor) else group_list
    numbers = integers("group_list", listed)
    ends = [0, *(accumulate(numbers) if holds_sizes else numbers)]
    if ends != sorted(ends) or ends[-1] > rows:
        raise ValueError(f"group_list is {listed}; expected consecutive groups within {rows} rows")
    return ends


@api("torch_npu")
@only_defaults(
    act_type=0,
    **dict.fromkeys(("scale", "offset", "antiquant_scale", "antiquant_offset", "per_token_scale")),
    **dict.fromkeys(("activation_input", "activation_quant_scale", "activation_quant_offset")),
    **dict.fromkeys(("output_dtype", "tuning_config")),
)
def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Sequence[Tensor] | None = None,
    group_list: Tensor | Sequence[int] | None = None,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int = 0,
) -> list[Tensor]:
    """x · weight + bias for each group of rows, with that group's (K, N) weight.

    `group_list` cuts one `x` by ends (type 0) or sizes (type 1), and a tensor there is waited for.
    Without it the lists pair up. `split_item` 2 or 3 stacks the results by rows.
    """
    if integer("split_item", split_item) not in range(4):
        raise ValueError(f"split_item is {split_item}; expected 0 to 3")
    if group_type not in (None, -1, 0):
        raise ValueError(f"group_type is {group_type}; expected None, -1 or 0")
    holds_sizes, spare = zero_or_one("group_list_type", group_list_type), 0
    if not isinstance(x, list | tuple):
        raise TypeError(f"x is a {type(x).__name__}; expected a list of tensors")
    parts, weights = [of_kind("x", part) for part in x], _per_group("weight", weight, 2)
    if group_list is not None and len(parts) == 1:
        whole = shaped("x", parts[0], "M", "K")
        ends = _group_ends(group_list, holds_sizes, len(whole))
        parts, spare = [whole[start:end] for start, end in pairwise(ends)], len(whole) - ends[-1]
    biases = [None] * len(parts) if bias is None or bias == [] else _per_group("bias", bias, 1)
    for name, listed in (("weight", weights), ("bias", biases)):
        if len(listed) != len(parts):
            raise ValueError(f"{name} has {len(listed)} groups; expected {len(parts)}, as x is cut")
    results = []
    for part, matrix, added in zip(parts, weights, biases, strict=True):
        require_rank("x", part.layout.spec, 2)
        results.append(_affine(part, shaped("weight", matrix, part.shape[-1], "N"), added))
    if split_item < 2:
        return results
    if spare:
        results.append(xp.zeros((spare, results[0].shape[1]), whole.dtype, device=whole.device))
    return [xp.concat(results)]


def _require_unpadded(padded_mode: bool) -> None:
    if padded_mode:
        raise ValueError("padded_mode is not supported; expected False")


@api("torch_npu")
def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    """Each token once for each of its experts, grouped by expert; and the row where each went."""
    _require_unpadded(padded_mode)
    tokens = shaped("tokens", tokens, "T", "H", kinds=dtypes.REAL)
    indices = of_kind("indices", indices, dtypes.INTEGRAL, beside=tokens)
    if indices.ndim > 2 or indices.shape[:1] != tokens.shape[:1]:
        raise ValueError(f"indices has shape {indices.shape}; expected ({len(tokens)}, k) or 1-D")
    order = xp.argsort(indices.reshape(indices.size), stable=True)
    kept = 0 if num_out_tokens is None else integer("num_out_tokens", num_out_tokens)
    sources = (order[:kept] if kept > 0 else order) // max(math.prod(indices.shape[1:]), 1)
    return xp.take(tokens, sources, 0), cast(xp.argsort(order), dtypes.int32)


@api("torch_npu")
def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> Tensor:
    """Put permuted rows back in order and, given (T, k) `probs`, sum each token's by weight."""
    _require_unpadded(padded_mode)
    if restore_shape is not None:
        raise ValueError("restore_shape is not supported; expected None")
    x = shaped("permuted_tokens", permuted_tokens, "P", "H")
    places = shaped("sorted_indices", sorted_indices, "T·k", kinds=dtypes.INTEGRAL, beside=x)
    if probs is None:
        return xp.take(x, places, 0)
    probs = shaped("probs", probs, "T", "k", beside=x)
    if probs.size != places.size:
        raise ValueError(f"probs has shape {probs.shape}; expected {places.size} elements")
    return cast((probs[:, None] @ xp.take(x, places.reshape(probs.shape), 0))[:, 0], x.dtype)
