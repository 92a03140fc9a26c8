"""The vendor's ways of laying out heads and sequences, and of saying which keys a query sees."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import opwire.array_api as xp
from opwire.array_api.arguments import integer, integers
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.nn.attending import attend
from opwire.prims import dtypes
from opwire.prims.layout import Shape
from opwire.torch_npu.operands import of_kind, shaped

Lengths: TypeAlias = Sequence[int] | Tensor | None

# Where batch, heads, sequence and depth lie once heads have an axis, and TND a batch of one.
_AXES = {
    "BSH": (0, 2, 1, 3),
    "SBH": (1, 2, 0, 3),
    "BSND": (0, 2, 1, 3),
    "BNSD": (0, 1, 2, 3),
    "TND": (0, 2, 1, 3),
}
_WIDEST_BAND = 2**62
NO_BAND = (_WIDEST_BAND, _WIDEST_BAND)


def by_heads(name: str, x: Tensor, layout: str, heads: int) -> Tensor:
    """A view of `x` as (B, N, S, D)."""
    x = shaped(name, x, *(heads if letter == "N" else letter for letter in layout))
    if layout.endswith("H"):
        if not heads or x.shape[2] % heads:
            raise ValueError(f"{name} has shape {x.shape}; expected H to hold {heads} equal heads")
        x = x.reshape(*x.shape[:2], heads, x.shape[2] // heads)
    return (x[None] if layout == "TND" else x).transpose(_AXES[layout])


def laid_out(x: Tensor, layout: str) -> Tensor:
    """A (B, N, S, D) tensor, contiguous in `layout`."""
    x = xp.moveaxis(x, range(4), _AXES[layout])
    x = x if x.layout.contiguous else x.copy()
    if layout.endswith("H"):
        return x.reshape(*x.shape[:2], x.shape[2] * x.shape[3])
    return x[0] if layout == "TND" else x


def listed(name: str, lengths: Lengths) -> Shape:
    return integers(name, lengths.tolist() if isinstance(lengths, Tensor) else lengths)


def lengths_of(name: str, lengths: Lengths, samples: int, most: int) -> Shape:
    """The length of each sample, from one for all, one for each, or none."""
    numbers = (most,) if lengths is None else listed(name, lengths)
    if len(numbers) not in (1, samples) or not all(0 <= n <= most for n in numbers):
        raise ValueError(f"{name} is {numbers}; expected 1 or {samples} lengths from 0 to {most}")
    return numbers * samples if len(numbers) == 1 else numbers


def sequences(name: str, x: Tensor, ends: Lengths, count: int | None = None) -> list[Tensor]:
    """The sequences that are packed end to end in `x`."""
    cuts = [0, *listed(name, ends)]
    if len(cuts) < 2 or cuts != sorted(cuts) or cuts[-1] > x.shape[2]:
        raise ValueError(f"{name} is {cuts[1:]}; expected rising ends, up to {x.shape[2]}")
    if count not in (None, len(cuts) - 1):
        raise ValueError(f"{name} is {cuts[1:]}; expected {count} ends, one for each sequence")
    return [x[:, :, start:end] for start, end in pairwise(cuts)]


def joined(parts: Sequence[Sequence[Tensor]], length: int) -> list[Tensor]:
    """Each sequence's results end to end, with zeros for the rows after the last."""
    results = [xp.concat(same, 2) for same in zip(*parts, strict=True)]
    widths = [(0, 0), (0, 0), (0, length - results[0].shape[2]), (0, 0)]
    return [xp.pad(x, widths[: x.ndim]) if widths[2][1] else x for x in results]


def checked_mode(sparse_mode: int) -> int:
    if (mode := integer("sparse_mode", sparse_mode)) not in range(5):
        raise ValueError(f"sparse_mode is {mode}; expected 0 to 4")
    return mode


class Scoring(NamedTuple):
    """What one call does to the scores of every sequence."""

    scale: float
    atten_mask: Tensor | None
    sparse_mode: int
    # How far before and after its own place a query sees, in sparse modes 0 and 4.
    band: tuple[int, int]
    # Whether masks are made for the longest sequence, and cut down for each.
    packed: bool
    pse: Tensor | None = None
    dropout_p: float = 0.0
    seed: int = 0

    def attend(
        self,
        operands: Sequence[Tensor],
        query_lengths: Shape | None = None,
        key_lengths: Shape | None = None,
        number: int = 0,
    ) -> list[Tensor]:
        """The primitive's results for a batch, or for the sequence with this `number`."""
        query, key, value = operands
        first, end = self._limits(query, key, query_lengths, key_lengths)
        shape, mask = (*query.shape[:3], key.shape[2]), None
        if self.atten_mask is not None and self.sparse_mode < 2:
            kinds = dtypes.BOOLEAN | {dtypes.uint8, dtypes.int8}
            mask = self._fitted("atten_mask", self.atten_mask, kinds, query, shape) == 0
        if self.pse is not None:
            pse = self._fitted("pse", self.pse, dtypes.FLOATING, query, shape)
            added = cast(pse, dtypes.accumulator(query.dtype)) * self.scale
            mask = added if mask is None else xp.where(mask, added, -math.inf)
        return attend(
            query,
            key,
            value,
            scale=self.scale,
            first=first,
            end=end,
            mask=mask,
            dropout_p=self.dropout_p,
            seed=self.seed + number,
        )

    def _fitted(
        self, name: str, x: Tensor, kinds: frozenset[dtypes.DType], query: Tensor, shape: Shape
    ) -> Tensor:
        x = of_kind(name, x, kinds, beside=query)
        if self.packed and x.ndim >= 2:
            x = x[..., : shape[2], : shape[3]]
        pairs = zip(x.shape[::-1], shape[::-1], strict=False)
        if x.ndim > 4 or any(have not in (1, wanted) for have, wanted in pairs):
            raise ValueError(f"{name} has shape {x.shape}; expected one that broadcasts to {shape}")
        return x

    def _limits(
        self, query: Tensor, key: Tensor, query_lengths: Shape | None, key_lengths: Shape | None
    ) -> tuple[Tensor | None, Tensor | None]:
        def column(lengths: Shape | None, x: Tensor) -> Tensor:
            numbers = x.shape[2:3] if lengths is None else lengths
            return xp.asarray(numbers, dtypes.int64, device=query.device)[:, None]

        mode = 1 if self.atten_mask is None else self.sparse_mode
        before, after = (max(min(n, _WIDEST_BAND), -_WIDEST_BAND) for n in self.band)
        if mode == 0 and before >= query.shape[2] and after >= key.shape[2]:
            mode = 1  # the band hides nothing
        if mode == 1 and query_lengths is None:
            return None, None if key_lengths is None else column(key_lengths, key)
        queries, keys = column(query_lengths, query), column(key_lengths, key)
        rows, first, end = xp.arange(query.shape[2], device=query.device), None, keys
        if mode != 1:
            own, banded = rows if mode in (0, 2) else rows + (keys - queries), mode in (0, 4)
            first = own - before if banded else None
            end = xp.minimum(own + (after + 1 if banded else 1), keys)
        return first, end if query_lengths is None else xp.where(rows < queries, end, 0)
