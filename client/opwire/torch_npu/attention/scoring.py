"""The one attention under all of the vendor's: which keys a query sees, and what is added."""

import math
from collections.abc import Callable
from typing import NamedTuple

import opwire.array_api as xp
from opwire.array_api.arguments import integer
from opwire.array_api.promotion import cast, scalar, wide
from opwire.array_api.tensor import Tensor
from opwire.nn.attending import attend, attention_weights, by_shared_heads, within_limits
from opwire.prims import dtypes
from opwire.prims.layout import Shape
from opwire.torch_npu.attention.layouts import Packing, Sizes, laid_out
from opwire.torch_npu.operands import of_kind, shaped, wide_as

# The vendor's sparse modes.
BAND_FROM_FIRST, MASK_ALONE, CAUSAL_FROM_FIRST, CAUSAL_FROM_LAST, BAND_FROM_LAST = range(5)
_STATISTIC_COPIES = 8
_WIDEST_BAND = 2**62
NO_BAND = (_WIDEST_BAND, _WIDEST_BAND)
_MASKS = dtypes.BOOLEAN | {dtypes.uint8, dtypes.int8}


class Attended(NamedTuple):
    result: Tensor
    # Each row's largest score, and its sum of exp(score - largest).
    largest: Tensor
    total: Tensor

    def log_sum_exp(self) -> Tensor:
        """With a last axis of 1."""
        # The logarithm of an empty row's 0 would count as an overflow in the float status.
        return xp.where(
            self.total == 0, -math.inf, self.largest + xp.log(xp.maximum(self.total, 1))
        )[..., None]

    def statistics(self, layout: str) -> tuple[Tensor, Tensor]:
        """The two as training saves them, each repeated along a last axis."""
        largest, total = (
            laid_out(xp.broadcast_to(x[..., None], (*x.shape, _STATISTIC_COPIES)), layout)
            for x in (self.largest, self.total)
        )
        return largest, total


class Dropout(NamedTuple):
    p: float
    # Gives so many booleans, true for a weight that is kept. They go sequence by sequence.
    kept: Callable[[int], Tensor]


def masked_by(atten_mask: Tensor | None, sparse_mode: int) -> tuple[Tensor | None, int]:
    """The mask whose values count, and the mode that applies."""
    if (mode := integer("sparse_mode", sparse_mode)) not in range(5):
        raise ValueError(f"sparse_mode is {mode}; expected 0 to 4")
    if atten_mask is None:
        return None, MASK_ALONE
    return of_kind("atten_mask", atten_mask, _MASKS) if mode <= MASK_ALONE else None, mode


class Scoring(NamedTuple):
    """What one call does to the scores of every sequence."""

    scale: float
    # Not zero where a key is hidden.
    hidden: Tensor | None = None
    mode: int = MASK_ALONE
    # How far before and after its own place a query sees, in the two modes with a band.
    band: tuple[int, int] = NO_BAND
    # Its name, and what is added to the scaled scores.
    bias: tuple[str, Tensor] | None = None
    # Whether masks may be made for longer sequences, and so are cut down.
    cuts: bool = False
    # For each head, the score of a key whose value is zero.
    sinks: Tensor | None = None
    dropout: Dropout | None = None
    # For each sequence, how many of its first keys a causal mode shows to every query.
    prefix: Tensor | None = None

    def padded(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        queries: Sizes | None = None,
        keys: Sizes | None = None,
    ) -> Attended:
        """Attention of (B, N, S, D) tensors, of whose samples so many queries and keys count."""
        first, end = self.limits(query, key.shape[2], queries, keys)
        shape, mask = (*query.shape[:3], key.shape[2]), self.mask(query, key.shape[2])
        if self.dropout is None:
            return self._with_sinks(
                *attend(query, key, value, scale=self.scale, first=first, end=end, mask=mask)
            )
        # Dropout needs the weights themselves, so the primitive is asked only for its statistics.
        _, largest, total = attend(
            query, key, value[..., :1], scale=self.scale, first=first, end=end, mask=mask
        )
        seen = within_limits(
            query,
            key,
            scalar(0, dtypes.int64) if first is None else first,
            scalar(shape[3], dtypes.int64) if end is None else end,
        )
        weights = attention_weights(
            wide(query), wide(key), seen, [] if mask is None else [mask], total, self.scale
        )
        weights = xp.where(self._kept(self.dropout, shape, queries, keys), weights, 0) / (
            1 - self.dropout.p or 1
        )
        return self._with_sinks(
            cast(by_shared_heads(weights, wide(value)), query.dtype), largest, total
        )

    def packed(
        self, query: Tensor, key: Tensor, value: Tensor, queries: Packing, keys: Packing
    ) -> Attended:
        """Attention of sequences that lie end to end."""
        if self.needs_padding(queries, keys):
            operands = queries.padded(query), keys.padded(key), keys.padded(value)
            return Attended(
                *map(
                    queries.packed,
                    self._replace(cuts=True).padded(*operands, queries.sizes, keys.sizes),
                )
            )
        first, end = self.packed_limits(queries, keys)
        return self._with_sinks(*attend(query, key, value, scale=self.scale, first=first, end=end))

    def mask(self, query: Tensor, room: int) -> Tensor | None:
        """As the primitive takes it: added to the scores, or true where a key is seen."""
        shape, mask = (*query.shape[:3], room), None
        if self.hidden is not None:
            hidden = self._fitted("atten_mask", self.hidden, shape)
            mask = ~hidden if hidden.dtype is dtypes.bool_ else hidden == 0
        if self.bias is not None:
            added = cast(self._fitted(*self.bias, shape), dtypes.accumulator(query.dtype))
            mask = added if mask is None else xp.where(mask, added, -math.inf)
        return mask

    def needs_padding(self, queries: Packing, keys: Packing) -> bool:
        """Masks and dropout go by sequence. Even sequences are a padded batch as they lie."""
        is_by_sequence = self.hidden is not None or self.bias or self.dropout
        return bool(is_by_sequence) or (queries.is_even and keys.is_even)

    def packed_limits(self, queries: Packing, keys: Packing) -> tuple[Tensor, Tensor]:
        """`limits`, among the keys of all the sequences."""
        owners, rows = queries.places()
        counts, lengths, starts = (
            xp.take(x, owners) for x in (queries.sizes.values, keys.sizes.values, keys.starts)
        )
        first, end = self._within(self.mode, rows, counts, lengths, owners)
        return (
            starts if first is None else starts + xp.maximum(first, 0),
            xp.where(rows < counts, starts + end, 0),
        )

    def limits(
        self, query: Tensor, room: int, queries: Sizes | None, keys: Sizes | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """The first key that each query sees, and the one after the last. None is no limit."""
        mode, count = self.mode, query.shape[2]
        if any(x is not None and x.starts is not None for x in (queries, keys)):
            return self._left_padded_limits(query, room, queries, keys)
        if mode == BAND_FROM_FIRST and self.band[0] >= count and self.band[1] >= room:
            mode = MASK_ALONE  # the band hides nothing
        if queries is not None and queries.known is not None and set(queries.known) == {count}:
            queries = None
        if mode == CAUSAL_FROM_LAST and count == 1:
            mode = MASK_ALONE
        if mode == MASK_ALONE and queries is None:
            return None, None if keys is None else keys.values[:, None]
        rows = xp.arange(count, device=query.device)
        counts, lengths = (
            scalar(most, dtypes.int64) if x is None else x.values[:, None]
            for x, most in ((queries, count), (keys, room))
        )
        first, end = self._within(mode, rows, counts, lengths)
        return first, end if queries is None else xp.where(rows < counts, end, 0)

    def _left_padded_limits(
        self, query: Tensor, room: int, queries: Sizes | None, keys: Sizes | None
    ) -> tuple[Tensor, Tensor]:
        """A sequence that would start before its sample does sees nothing."""
        zero = scalar(0, dtypes.int64)
        (counts, skipped), (lengths, starts) = (
            (scalar(most, dtypes.int64), zero)
            if x is None
            else (x.values[:, None], zero if x.starts is None else x.starts[:, None])
            for x, most in ((queries, query.shape[2]), (keys, room))
        )
        rows = xp.arange(query.shape[2], device=query.device) - skipped
        first, end = self._within(self.mode, rows, counts, lengths)
        is_real = (rows >= 0) & (rows < counts) & (xp.minimum(starts, skipped) >= 0)
        first = starts if first is None else starts + xp.maximum(first, 0)
        return first, xp.where(is_real, starts + end, 0)

    def _within(
        self, mode: int, rows: Tensor, queries: Tensor, keys: Tensor, owners: Tensor | None = None
    ) -> tuple[Tensor | None, Tensor]:
        if mode == MASK_ALONE:
            return None, keys
        own = rows if mode in (BAND_FROM_FIRST, CAUSAL_FROM_FIRST) else rows + (keys - queries)
        if mode in (CAUSAL_FROM_FIRST, CAUSAL_FROM_LAST):
            end = own + 1
            if self.prefix is not None:
                end = xp.maximum(
                    end, self.prefix[:, None] if owners is None else self.prefix[owners]
                )
            return None, xp.minimum(end, keys)
        before, after = (max(min(n, _WIDEST_BAND), -_WIDEST_BAND) for n in self.band)
        return own - before, xp.minimum(own + (after + 1), keys)

    def _fitted(self, name: str, x: Tensor, shape: Shape) -> Tensor:
        if self.cuts and x.ndim >= 2:
            x = x[..., : shape[2], : shape[3]]
        pairs = zip(x.shape[::-1], shape[::-1], strict=False)
        if x.ndim > 4 or any(have not in (1, wanted) for have, wanted in pairs):
            raise ValueError(f"{name} has shape {x.shape}; expected one that broadcasts to {shape}")
        return x

    def _with_sinks(self, result: Tensor, largest: Tensor, total: Tensor) -> Attended:
        if self.sinks is None:
            return Attended(result, largest, total)
        sinks = wide_as(result, "sink", self.sinks, result.shape[1])[:, None]
        highest = xp.where(total == 0, sinks, xp.maximum(largest, sinks))
        of_keys = total * xp.exp(xp.minimum(largest - highest, 0))
        whole = of_keys + xp.exp(sinks - highest)
        return Attended(
            cast(wide(result) * (of_keys / whole)[..., None], result.dtype), highest, whole
        )

    def _kept(
        self, dropout: Dropout, shape: Shape, queries: Sizes | None, keys: Sizes | None
    ) -> Tensor:
        if queries is None or keys is None:
            return dropout.kept(math.prod(shape)).reshape(shape)
        _, heads, rows, columns = shape
        count = weight_count(heads, queries, keys)
        areas = heads * queries.values * keys.values
        starts, heights, widths = (
            x[:, None, None, None]
            for x in (xp.cumulative_sum(areas) - areas, queries.values, keys.values)
        )
        head, row, column = (xp.arange(n, device=areas.device) for n in (heads, rows, columns))
        places = starts + (head[:, None, None] * heights + row[:, None]) * widths + column
        return xp.take(dropout.kept(count), xp.minimum(places, count - 1))


def weight_count(heads: int, queries: Sizes, keys: Sizes) -> int:
    """How many weights the sequences have, or at most if their lengths are on the device."""
    if queries.known is None or keys.known is None:
        return heads * queries.longest * keys.longest
    return heads * sum(
        rows * columns for rows, columns in zip(queries.known, keys.known, strict=True)
    )


def with_rope(name: str, x: Tensor, rope: Tensor | None) -> Tensor:
    """`x` with the features that carry its position."""
    if rope is None:
        return x
    return xp.concat([x, shaped(name, rope, *x.shape[:-1], "D", kinds=frozenset({x.dtype}))], -1)


def softmax_parts(scores: Tensor, seen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """exp(score - largest), each row's largest score, and its sum. All are 0 if it sees nothing."""
    scores = xp.where(seen, scores, -math.inf)
    largest = (xp.max if scores.shape[-1] else xp.sum)(scores, -1, keepdims=True)
    largest = xp.where(largest == -math.inf, 0, largest)
    weights = xp.exp(scores - largest)
    return weights, largest, xp.sum(weights, -1, keepdims=True)


def by_element(blocks: Tensor, axis: int, size: int, extent: int) -> Tensor:
    """A mask of `extent` elements along `axis`, from one of blocks of `size`."""
    before = (slice(None),) * axis
    used = blocks[(*before, slice(-(-extent // size)))]
    return xp.repeat(used, min(size, extent), axis=axis)[(*before, slice(extent))]
