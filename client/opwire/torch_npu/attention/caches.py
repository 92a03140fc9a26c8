"""Writing keys and values into paged caches, and reading them back."""

from collections.abc import Iterator

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import require_choice
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, tensor, wide
from opwire.array_api.tensor import Tensor
from opwire.torch_npu.attention.layouts import Packing
from opwire.torch_npu.attention.pages import STORED, read_tokens, write_tokens
from opwire.torch_npu.layers.normalization import over_gamma
from opwire.torch_npu.layers.rotary import interleave_rotated
from opwire.torch_npu.operands import as_rows, indices_of, shaped, spread_over, target
from opwire.torch_npu.quantization.formats import LARGEST, quantized
from opwire.torch_npu.signatures import operator, store

__all__ = [
    "npu_gather_pa_kv_cache",
    "npu_gather_pa_kv_cache_functional",
    "npu_kv_rmsnorm_rope_cache",
    "npu_scatter_pa_cache",
    "npu_scatter_pa_kv_cache",
]

_COMPRESSION = "compress_lens compress_seq_offsets seq_lens"
# The bytes in a piece of a token, in the format FRACTAL_NZ.
_PIECE_BYTES = 32


@operator(writes="key_cache value_cache", unsupported=_COMPRESSION)
def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    compress_lens: Tensor | None = None,
    compress_seq_offsets: Tensor | None = None,
    seq_lens: Tensor | None = None,
    cache_mode: str | None = "PA_NZ",
) -> None:
    """Write (T, N, D) tokens into their slots of the caches. A negative slot is skipped.

    The caches are (blocks, N · D / 16, block size, 16), or (blocks, block size, N, D) in mode
    "Norm" or None.
    """
    require_choice("cache_mode", cache_mode or "Norm", ("Norm", "PA_NZ"))
    is_nz = (
        cache_mode == "PA_NZ" and target("key_cache", key_cache).shape[2:] != tensor(key).shape[1:]
    )
    write_tokens(
        ("slot_mapping", slot_mapping),
        is_nz,
        key_cache=(key_cache, key),
        value_cache=(value_cache, value),
    )


@operator(writes="key_cache", unsupported=_COMPRESSION)
def npu_scatter_pa_cache(
    key: Tensor,
    slot_mapping: Tensor,
    *,
    compress_lens: Tensor | None = None,
    compress_seq_offsets: Tensor | None = None,
    seq_lens: Tensor | None = None,
    key_cache: Tensor,
) -> Tensor:
    """`npu_scatter_pa_kv_cache` for one (blocks, block size, N, D) cache, which is returned."""
    write_tokens(("slot_mapping", slot_mapping), False, key_cache=(key_cache, key))
    return key_cache


def loaded(
    key_cache: Tensor,
    value_cache: Tensor,
    table: Tensor,
    lengths: tuple[str, Tensor],
    starts: Tensor | None,
    are_ends: bool,
    rows: int,
) -> Iterator[Tensor]:
    """The keys, and then the values."""
    key_cache = shaped("key_cache", key_cache, "blocks", "size", "N", "D", kinds=STORED)
    listed, room = (
        indices_of(*lengths, "B", beside=key_cache),
        xp.broadcast_to(key_cache[:1, :1, :1, :1], (1, 1, rows, 1)),
    )
    sequences = Packing.by_sizes(lengths[0], xp.diff(listed) if are_ends else listed, room)
    return read_tokens(table, sequences, starts, key_cache=key_cache, value_cache=value_cache)


@operator()
def npu_gather_pa_kv_cache_functional(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    seq_offset: Tensor | None = None,
    is_seq_lens_cumsum: bool = False,
) -> tuple[Tensor, Tensor]:
    """The sequences' keys and values, end to end, with as many rows as `key` has.

    Cumulative lengths start with 0. A sequence is read from the block that has its `seq_offset`.
    """
    keys, values = loaded(
        key_cache,
        value_cache,
        block_tables,
        ("seq_lens", seq_lens),
        seq_offset,
        is_seq_lens_cumsum,
        len(tensor(key)),
    )
    return keys, values


@operator(writes="key value")
def npu_gather_pa_kv_cache(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    seq_offset: Tensor | None = None,
    is_seq_lens_cumsum: bool = False,
) -> None:
    """`npu_gather_pa_kv_cache_functional`, written into `key` and `value`."""
    tokens = loaded(
        key_cache,
        value_cache,
        block_tables,
        ("seq_lens", seq_lens),
        seq_offset,
        is_seq_lens_cumsum,
        len(target("key", key)),
    )
    store("key", key, next(tokens))
    store("value", value, next(tokens))


def for_cache(
    x: Tensor,
    cache: Tensor,
    scale: tuple[str, Tensor | None],
    offset: tuple[str, Tensor | None] = ("", None),
) -> Tensor:
    """`x` in the cache's dtype. For a quantised one, that is x · scale + offset."""
    if (cache.dtype in LARGEST) != (scale[1] is not None):
        raise ValueError(
            f"the cache has dtype {cache.dtype}; expected {scale[0]} with a quantised one alone"
        )
    if scale[1] is None:
        return cast(x, cache.dtype)
    x = wide(x) * spread_over(wide(x), scale[0], scale[1])
    return quantized(
        x if offset[1] is None else x + spread_over(x, offset[0], offset[1]), cache.dtype
    )


def write_latents(slots: tuple[str, Tensor], is_nz: bool, **caches: tuple[Tensor, Tensor]) -> None:
    """`write_tokens`, for caches whose shape is (blocks, block size, N, D) even in FRACTAL_NZ."""

    def in_pieces(name: str, cache: Tensor) -> Tensor:
        blocks, size, *_ = shaped(name, cache, "blocks", "size", "N", "D", kinds=STORED).shape
        return (
            cache.reshape(blocks, -1, size, _PIECE_BYTES // cache.itemsize, copy=False)
            if is_nz
            else cache
        )

    write_tokens(
        slots, is_nz, **{name: (in_pieces(name, cache), x) for name, (cache, x) in caches.items()}
    )


def _slots(index: Tensor, mode: str, samples: int, steps: int, size: int, like: Tensor) -> Tensor:
    """Each token's slot, or -1."""
    places = xp.arange(steps, device=like.device)
    if mode == "Norm":
        index = indices_of("index", index, samples, steps, beside=like)
        index = bind(prims.checked_ids, xp.maximum(index, -1) + 1, count=size + 1) - 1
        return xp.where(
            index < 0, -1, index + xp.arange(samples, device=like.device)[:, None] * size
        ).reshape(index.size)
    if "BLK" not in mode:
        return indices_of("index", index, samples * steps, beside=like)
    starts = indices_of("index", index, samples * -(-steps // size), beside=like).reshape(
        samples, -(-steps // size)
    )
    starts = xp.take(starts, places // size, 1)
    return xp.where(starts < 0, -1, starts // size * size + places % size).reshape(starts.size)


@operator(writes="k_cache ckv_cache")
def npu_kv_rmsnorm_rope_cache(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    *,
    k_rope_scale: Tensor | None = None,
    c_kv_scale: Tensor | None = None,
    k_rope_offset: Tensor | None = None,
    c_kv_offset: Tensor | None = None,
    v: Tensor | None = None,
    epsilon: float = 1e-05,
    cache_mode: str = "Norm",
    is_output_kv: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Cache the RMS norm of the first features of (B, 1, S, D) `kv`, and the rotation of the rest.

    With `v`, all of `kv` is normalised and its first features rotated, and `v` is cached as it is.
    Gives both caches, and then what was written to each before any quantising, whatever
    `is_output_kv` says. In mode "Norm" the caches are (B, 1, length, D) and `index` is (B, S).
    """
    require_choice(
        "cache_mode", cache_mode, ("Norm", "PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ")
    )
    kv, width = shaped("kv", kv, "B", 1, "S", "D"), shaped("gamma", gamma, "D").size
    samples, _, steps, _ = kv.shape
    latent = over_gamma(wide(kv[..., :width]), gamma, None, epsilon)[0]
    if v is None:
        key = interleave_rotated("kv", kv[..., width:], cos, sin)
    else:
        turned = tensor(cos, kv).shape[-1]
        key = xp.concat(
            [interleave_rotated("kv", latent[..., :turned], cos, sin), latent[..., turned:]], -1
        )
        latent = shaped("v", v, samples, 1, steps, "D", beside=kv)
    caches = {}
    for name, cache, x, scale, offset in (
        ("k_cache", k_cache, key, ("k_rope_scale", k_rope_scale), ("k_rope_offset", k_rope_offset)),
        ("ckv_cache", ckv_cache, latent, ("c_kv_scale", c_kv_scale), ("c_kv_offset", c_kv_offset)),
    ):
        cache = shaped(name, target(name, cache), "A", "B", "C", "D", kinds=STORED)  # noqa: PLW2901
        caches[name] = (
            xp.swapaxes(cache, 1, 2) if cache_mode == "Norm" else cache,
            as_rows(for_cache(x, cache, scale, offset)),
        )
    slots = _slots(index, cache_mode, samples, steps, caches["k_cache"][0].shape[1], kv)
    write_latents(("index", slots), cache_mode.endswith("NZ"), **caches)
    return k_cache, ckv_cache, cast(key, kv.dtype), cast(latent, kv.dtype)
