"""Caches that are kept in blocks: reading, writing, and attending to them.

Here a cache is a view of shape (blocks, block size, ...), whatever its order in memory.
"""

import math
from collections.abc import Iterator

import opwire.array_api as xp
from opwire import nn, prims
from opwire.array_api.dispatch import bind, copy_into, writing
from opwire.array_api.promotion import cast, tensor
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.prims.layout import memory_order
from opwire.torch_npu.attention.layouts import Packing, Sizes
from opwire.torch_npu.attention.scoring import BAND_FROM_FIRST, BAND_FROM_LAST, MASK_ALONE, Scoring
from opwire.torch_npu.operands import indices_of, shaped, target

STORED = dtypes.FLOATING | dtypes.FLOAT8 | {dtypes.int8, dtypes.uint8, dtypes.int16, dtypes.int32}
# With more queries than this in a sequence, gathering its keys costs little beside the products.
_MOST_IN_PLACE = 64


def table_of(name: str, block_table: Tensor, samples: int | str, like: Tensor) -> Tensor:
    table = shaped(name, block_table, samples, "blocks", kinds=dtypes.INTEGRAL, beside=like)
    return table if table.dtype is dtypes.int32 else cast(table, dtypes.int64)


def gathered(cache: Tensor, table: Tensor, keys: Sizes, heads: int) -> Tensor:
    """Each sample's blocks, as (B, N, S, D). Entries of the table past its length are not read."""
    size = cache.shape[1]
    starts = xp.arange(0, keys.longest, size, device=cache.device)
    ids = xp.where(starts < keys.values[:, None], table[:, : starts.size], 0)
    rows = xp.take(cache, bind(prims.checked_ids, ids, count=len(cache)), 0)
    rows = rows.reshape(len(table), starts.size * size, heads, math.prod(cache.shape[2:]) // heads)
    return rows[:, : keys.longest].transpose(0, 2, 1, 3)


def can_attend_in_place(scoring: Scoring, query: Tensor, *caches: Tensor) -> bool:
    is_plain = scoring.sinks is None and scoring.mode not in (BAND_FROM_FIRST, BAND_FROM_LAST)
    return (
        is_plain
        and query.shape[2] <= _MOST_IN_PLACE
        and all(x.ndim == 4 and x.dtype is query.dtype for x in caches)
    )


def attend_in_place(
    scoring: Scoring,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    table: Tensor,
    queries: Sizes | None,
    keys: Sizes,
) -> Tensor:
    """The result of `Scoring.padded`, with no copy of the caches."""
    end = scoring.limits(query, keys.longest, queries, keys)[1]
    assert end is not None
    seen = (
        end
        if end.shape[1] == 1 and queries is None and scoring.mode == MASK_ALONE
        else xp.maximum(end, 0)
    )
    mask, size = scoring.mask(query, keys.longest), max(key_cache.shape[1], 1)
    table = table[:, : max(-(-keys.longest // size), 1)]
    spare = table.shape[1] * size - keys.longest
    if spare and mask is not None and mask.shape[-1:] == (keys.longest,):
        mask = xp.pad(mask, [*[(0, 0)] * (mask.ndim - 1), (0, spare)])
    return xp.swapaxes(
        nn.paged_attention(
            xp.swapaxes(query, 1, 2), key_cache, value_cache, table, seen, mask, scale=scoring.scale
        ),
        1,
        2,
    )


def write_tokens(slots: tuple[str, Tensor], is_nz: bool, **caches: tuple[Tensor, Tensor]) -> None:
    """Write each pair's tokens, its second member, into its cache. A negative slot is skipped.

    A cache in the format FRACTAL_NZ is (blocks, pieces of a token, block size, a piece).
    """
    for name, (cache, _) in caches.items():
        require_rank(name, target(name, cache).layout.spec, *((4, 4) if is_nz else (3, 5)))
    first, tokens = next(iter(caches.values()))
    count = len(tensor(tokens, first))
    places, writes = indices_of(*slots, count, beside=first), []
    for name, (cache, x) in caches.items():  # so that an error leaves every cache as it was
        view, tokens = xp.swapaxes(cache, 1, 2) if is_nz else cache, tensor(x, cache)
        if (
            view.shape[:2] != (len(first), first.shape[1 + is_nz])
            or tokens.size != count * math.prod(view.shape[2:])
            or tokens.dtype is not cache.dtype
        ):
            raise ValueError(
                f"{name} has dtype {cache.dtype} and shape {cache.shape}; "
                f"expected blocks for {count} {tokens.dtype} tokens of shape {tokens.shape[1:]}"
            )
        writes.append((view, tokens.reshape(count, *view.shape[2:])))
    for view, rows in writes:
        order = memory_order(view.layout)
        with writing(view):
            copy_into([view], [bind(prims.scatter_slots, view, rows, places, order=order)])


def read_tokens(
    block_table: Tensor, sequences: Packing, starts: Tensor | None, **caches: Tensor
) -> Iterator[Tensor]:
    """The sequences' tokens, end to end. Each is read from the block that has its start.

    A cache is read when its turn comes, so a write that follows at once needs no copy.
    """
    first = next(iter(caches.values()))
    table, size = table_of("block_table", block_table, len(sequences), first), first.shape[1]
    owners, steps = sequences.places()
    is_real = steps < xp.take(sequences.sizes.values, owners)
    columns = steps // size
    offsets = steps - columns * size
    if starts is not None:
        columns = (
            columns
            + xp.take(indices_of("the offsets", starts, len(table), beside=first), owners) // size
        )
    columns = bind(prims.checked_ids, xp.where(is_real, columns, 0), count=table.shape[1])
    blocks = bind(prims.checked_ids, xp.where(is_real, table[owners, columns], 0), count=len(first))
    slots = xp.where(is_real, blocks * size + offsets, -1)
    pattern = len(first), size, "N", "D"
    sources = [shaped(name, x, *pattern, kinds=STORED) for name, x in caches.items()]
    return (bind(prims.gather_slots, x, slots) for x in sources)
