"""Attention on a cache that is kept in blocks."""

from opwire import prims
from opwire.array_api.arguments import integer
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, tensor
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.prims import dtypes
from opwire.prims.core import require_rank

__all__ = ["paged_attention"]


@api("nn")
def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: TensorLike,
    lengths: TensorLike,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
) -> Tensor:
    """Attention of (batch, queries, heads, features) on keys and values that are kept in blocks.

    The caches are (blocks, block size, key heads, features), and may have fewer heads than the
    query. Row b of `block_tables` lists the blocks of sequence b, in order. Entries past its
    length are not read. `lengths[b]` counts its keys, including those of the queries, which are
    its last tokens. With `is_causal`, a query does not see the keys of later queries.

    If `lengths` is (batch, queries), it gives the number of keys that each query sees, and
    `is_causal` changes nothing. `window` limits a query to its last so many keys. `attn_mask`
    broadcasts to (batch, heads, queries, table width · block size). A query that sees no key gives
    zeros.
    """
    query = tensor(query, key_cache)
    caches = [tensor(x, query) for x in (key_cache, value_cache)]
    tables, counts = tensor(block_tables, query), tensor(lengths, query)
    require_rank("query", query.layout.spec, 4, 4)
    require_rank("lengths", counts.layout.spec, 0, 2)
    if window is not None and integer("window", window) < 1:
        raise ValueError(f"window is {window}; expected at least 1, or None")
    masks = [] if attn_mask is None else [tensor(attn_mask, query)]
    if masks and masks[0].dtype in dtypes.FLOATING:
        masks = [cast(masks[0], dtypes.accumulator(query.dtype))]
    return bind(
        prims.paged_attention,
        query,
        *caches,
        tables,
        counts[:, None] if counts.ndim == 1 else counts,
        *masks,
        scale=max(query.shape[3], 1) ** -0.5 if scale is None else float(scale),
        causal=bool(is_causal) and counts.ndim < 2,
        window=int(window or 0),
    )
