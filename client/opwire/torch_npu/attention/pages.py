"""Caches that are kept in blocks: reading, writing, and attending to them.

Here a cache is a view of shape (blocks, block size, ...), whatever its order in memory.
"""

import math

import opwire.array_api as xp
from opwire import nn, prims
from opwire.array_api.dispatch import bind, writing
from opwire.array_api.promotion import cast, tensor
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.torch_npu.attention.layouts import Packing, Sizes
from opwire.torch_npu.attention.scoring import BAND_FROM_FIRST, BAND_FROM_LAST, MASK_ALONE, Scoring
from opwire.torch_npu.operands import indices_of, shaped, target
from opwire.torch_npu.quantization.formats import chosen

STORED = dtypes.FLOATING | dtypes.FLOAT8 | {dtypes.int8, dtypes.uint8, dtypes.int16, dtypes.int32}
# With more queries than this in a sequence, gathering its keys costs little beside the products.
_MOST_IN_PLACE = 16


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
    is_plain = (
        scoring.hidden is None
        and scoring.bias is None
        and scoring.sinks is None
        and scoring.mode not in (BAND_FROM_FIRST, BAND_FROM_LAST)
    )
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
    return xp.swapaxes(
        nn.paged_attention(
            xp.swapaxes(query, 1, 2), key_cache, value_cache, table, seen, scale=scoring.scale
        ),
        1,
        2,
    )


class _Slots:
    """Where tokens go in caches of so many blocks. A token with a negative slot goes nowhere."""

    def __init__(self, slots: Tensor, blocks: int, block_size: int) -> None:
        # Such a token repeats the last write that is real, so that no shape depends on the values.
        rows = xp.arange(slots.size, device=slots.device)
        self._sources = (
            xp.where(slots >= 0, rows, xp.max(xp.where(slots >= 0, rows, 0)))
            if slots.size
            else rows
        )
        slots = xp.take(slots, self._sources)
        self._is_real, self._extents = slots >= 0, (blocks, block_size)
        self._blocks, self._offsets = divmod(
            bind(prims.checked_ids, xp.maximum(slots, 0), count=blocks * block_size), block_size
        )

    def check(self, name: str, cache: Tensor, tokens: Tensor, is_nz: bool) -> None:
        view = xp.swapaxes(cache, 1, 2) if is_nz else cache
        count = self._sources.size
        if (
            view.shape[:2] != self._extents
            or tokens.size != count * math.prod(view.shape[2:])
            or tokens.dtype is not cache.dtype
        ):
            raise ValueError(
                f"{name} has dtype {cache.dtype} and shape {cache.shape}; "
                f"expected blocks for {count} {tokens.dtype} tokens of shape {tokens.shape[1:]}"
            )

    def write(self, cache: Tensor, tokens: Tensor, is_nz: bool) -> None:
        """A cache in the format FRACTAL_NZ is (blocks, pieces of a token, block size, a piece)."""
        view, count = xp.swapaxes(cache, 1, 2) if is_nz else cache, self._sources.size
        with writing(cache):
            rows = xp.take(tokens.reshape(count, *view.shape[2:]), self._sources, 0)
            rows = chosen(self._is_real.reshape(count, *[1] * (rows.ndim - 1)), rows, view[0, 0])
            if is_nz:
                pieces = xp.arange(cache.shape[1], device=cache.device)
                cache[self._blocks[:, None], pieces, self._offsets[:, None]] = rows
            else:
                cache[self._blocks, self._offsets] = rows


def write_tokens(slots: tuple[str, Tensor], is_nz: bool, **caches: tuple[Tensor, Tensor]) -> None:
    """Write each pair's tokens, its second member, into its cache."""
    for name, (cache, _) in caches.items():
        require_rank(name, target(name, cache).layout.spec, *((4, 4) if is_nz else (3, 5)))
    first, tokens = next(iter(caches.values()))
    places = _Slots(
        indices_of(*slots, len(tensor(tokens, first)), beside=first),
        len(first),
        first.shape[1 + is_nz],
    )
    pairs = {name: (cache, tensor(x, cache)) for name, (cache, x) in caches.items()}
    for name, pair in pairs.items():  # so that an error leaves every cache as it was
        places.check(name, *pair, is_nz)
    for pair in pairs.values():
        places.write(*pair, is_nz)


def read_tokens(
    block_table: Tensor, sequences: Packing, starts: Tensor | None, **caches: Tensor
) -> list[Tensor]:
    """The sequences' tokens, end to end. Each is read from the block that has its start."""
    first = next(iter(caches.values()))
    table, size = table_of("block_table", block_table, len(sequences), first), first.shape[1]
    owners, steps = sequences.places()
    is_real = steps < xp.take(sequences.sizes.values, owners)
    columns = steps // size
    if starts is not None:
        columns = (
            columns
            + xp.take(indices_of("the offsets", starts, len(table), beside=first), owners) // size
        )
    columns = bind(prims.checked_ids, xp.where(is_real, columns, 0), count=table.shape[1])
    blocks = bind(prims.checked_ids, xp.where(is_real, table[owners, columns], 0), count=len(first))
    return [
        chosen(
            is_real[:, None, None],
            shaped(name, x, len(first), size, "N", "D", kinds=STORED)[blocks, steps % size],
            0,
        )
        for name, x in caches.items()
    ]
