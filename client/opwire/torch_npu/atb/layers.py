"""Cache writes, rotation and other small operators of the library."""

import opwire.array_api as xp
from opwire.array_api.arguments import at_least
from opwire.array_api.dispatch import copy_into, writing
from opwire.array_api.promotion import tensor, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.torch_npu.attention.caches import loaded
from opwire.torch_npu.attention.pages import write_tokens
from opwire.torch_npu.experts.gating import within_best_groups
from opwire.torch_npu.layers.rotary import npu_mrope
from opwire.torch_npu.operands import indices_of, of_kind, shaped, spread_over, target
from opwire.torch_npu.products.scaling import product
from opwire.torch_npu.quantization.formats import quantized
from opwire.torch_npu.quantization.fused import npu_rms_norm_quant
from opwire.torch_npu.signatures import ATB, operator, store
from opwire.torch_npu.tensors.formats import Format, get_npu_format

__all__ = [
    "_npu_group_topk",
    "_npu_matmul_add_fp32",
    "_npu_quant_rms_norm",
    "_npu_quantize_per_tensor",
    "_npu_reshape_and_cache",
    "_npu_reshape_and_cache_siso",
    "_npu_rotary_embedding",
]


def _is_nz(cache: Tensor, tokens: Tensor) -> bool:
    return (
        get_npu_format(cache) == Format.FRACTAL_NZ and cache.shape[2:] != tensor(tokens).shape[1:]
    )


@operator(writes="key_cache value_cache")
def _npu_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor
) -> None:
    """`npu_scatter_pa_kv_cache`, in the mode that the caches' format calls for."""
    write_tokens(
        ("slot_indices", slot_indices),
        _is_nz(target("key_cache", key_cache), key),
        key_cache=(key_cache, key),
        value_cache=(value_cache, value),
    )


@operator(writes="key_cache")
def _npu_reshape_and_cache_siso(key: Tensor, key_cache: Tensor, slot_indices: Tensor) -> None:
    """`_npu_reshape_and_cache` for one cache."""
    write_tokens(
        ("slot_indices", slot_indices),
        _is_nz(target("key_cache", key_cache), key),
        key_cache=(key_cache, key),
    )


@operator(ATB, writes="key value")
def npu_paged_cache_load(
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_lens: Tensor,
    *,
    seq_starts: Tensor | None = None,
    cumsum: bool = False,
    key: Tensor | None = None,
    value: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`npu_gather_pa_kv_cache`. Without `key` and `value`, it waits for their length."""
    lengths = (
        "context_lens",
        indices_of("context_lens", context_lens, "B", beside=tensor(key_cache)),
    )
    if key is None and value is None:
        keys, values = loaded(
            key_cache,
            value_cache,
            block_table,
            lengths,
            seq_starts,
            cumsum,
            int(lengths[1][-1] if cumsum else xp.sum(lengths[1])),
        )
        return keys, values
    tokens = loaded(
        key_cache, value_cache, block_table, lengths, seq_starts, cumsum, len(target("key", key))
    )
    return store("key", key, next(tokens)), store("value", value, next(tokens))


@operator(writes="query key")
def _npu_rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox_style: bool,
) -> None:
    """`npu_mrope` in place, with one position for each token."""
    with writing(target("query", query)):
        places = tensor(positions, query).reshape(-1)
        turned = npu_mrope(
            places,
            query,
            target("key", key),
            cos_sin_cache,
            head_size,
            rotary_mode="half" if is_neox_style else "interleave",
        )
        copy_into([query, key], turned)


@operator(writes="C")
def _npu_matmul_add_fp32(x: Tensor, weight: Tensor, C: Tensor) -> None:  # noqa: N803
    """Add xᵀ · weight to the float32 `C`, with no rounding between."""
    x = shaped("x", x, "K", "M")
    weight = shaped("weight", weight, len(x), "N", beside=x)
    with writing(
        shaped("C", target("C", C), x.shape[1], weight.shape[1], kinds=frozenset({dtypes.float32}))
    ):
        C.fill(C + product(x.T, weight, None))


@operator(writes="y")
def _npu_quantize_per_tensor(x: Tensor, scale: Tensor, zero_point: Tensor, y: Tensor) -> None:
    """Write round(x / scale) + zero_point into the int8 `y`. An empty `zero_point` is 0."""
    z = wide(of_kind("x", x))
    zero = spread_over(z, "zero_point", zero_point) if tensor(zero_point, z).size else 0
    z = xp.round(z / spread_over(z, "scale", scale)) + zero
    store("y", y, quantized(z, dtypes.int8))


@operator(writes="self")
def _npu_group_topk(self: Tensor, k: int = 0, group_num: int = 1, n: int = 1) -> None:
    """Zero each token's scores outside the `k` groups of experts whose `n` best sum to the most."""
    with writing(shaped("self", target("self", self), "T", "E")):
        self.fill(
            within_best_groups(
                self,
                at_least(1, "group_num", group_num),
                at_least(1, "k", k),
                at_least(1, "n", n),
                0,
            )
        )


@operator(writes="output")
def _npu_quant_rms_norm(
    self: Tensor,
    gamma: Tensor,
    beta: Tensor,
    scale: Tensor,
    offset: Tensor,
    output: Tensor,
    eps: float = 1e-05,
) -> None:
    """`npu_rms_norm_quant`, written into `output`."""
    store("output", output, npu_rms_norm_quant(self, gamma, beta, scale, offset, eps))
