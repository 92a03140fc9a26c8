"""The vendor's ways of laying out heads, and of packing sequences end to end."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self, TypeAlias

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import integers
from opwire.array_api.dispatch import bind
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.layout import Shape
from opwire.torch_npu.operands import indices_of, shaped

Lengths: TypeAlias = Sequence[int] | Tensor | None


def by_heads(
    name: str,
    x: Tensor,
    layout: str,
    heads: int | str = "N",
    kinds: frozenset[DType] = dtypes.FLOATING,
) -> Tensor:
    """A view of `x` as (B, N, S, D). A layout with no B has a batch of one."""
    x = shaped(name, x, *(heads if letter == "N" else letter for letter in layout), kinds=kinds)
    if layout.endswith("H"):
        if isinstance(heads, str) or not heads or x.shape[2] % heads:
            raise ValueError(f"{name} has shape {x.shape}; expected H to hold {heads} equal heads")
        x = x.reshape(*x.shape[:2], heads, x.shape[2] // heads)
    return (x if "B" in layout else x[None]).transpose([_letters(layout).index(n) for n in "BNSD"])


def laid_out(x: Tensor, layout: str) -> Tensor:
    """A (B, N, S, D) tensor, contiguous in `layout`."""
    x = x.transpose(["BNSD".index(letter) for letter in _letters(layout)])
    x = x if x.layout.contiguous else x.copy()
    if layout.endswith("H"):
        return x.reshape(*x.shape[:2], x.shape[2] * x.shape[3])
    return x if "B" in layout else x[0]


def _letters(layout: str) -> str:
    return ("" if "B" in layout else "B") + layout.replace("H", "ND").replace("T", "S")


def _on_the_host(name: str, lengths: Any) -> Shape:
    return integers(name, lengths.tolist() if hasattr(lengths, "tolist") else lengths)


class Sizes(NamedTuple):
    """The length of each sequence. Lengths on the device are checked there, and not waited for."""

    values: Tensor
    # No length is greater than this.
    longest: int
    # The lengths, if the caller gave them on the host.
    known: Shape | None
    # Where each starts in its sample, if the samples are padded on the left.
    starts: Tensor | None = None

    @classmethod
    def of(cls, name: str, lengths: Lengths, samples: int | None, most: int, like: Tensor) -> Self:
        """From one length for all, one for each, or none."""
        if isinstance(lengths, Tensor):
            values = indices_of(
                name,
                lengths,
                samples if samples is not None and lengths.size != 1 else "B",
                beside=like,
            )
            return cls(
                xp.broadcast_to(
                    bind(prims.checked_ids, values, count=most + 1), (samples or values.size,)
                ),
                most,
                None,
            )
        numbers = (most,) if lengths is None else _on_the_host(name, lengths)
        count = len(numbers) if samples is None else samples
        if len(numbers) not in (1, count) or not all(0 <= n <= most for n in numbers):
            raise ValueError(f"{name} is {numbers}; expected 1 or {count} lengths from 0 to {most}")
        numbers = numbers * count if len(numbers) == 1 else numbers
        return cls(
            xp.asarray(numbers, dtypes.int64, device=like.device), max(numbers, default=0), numbers
        )


class Packing:
    """Sequences that lie end to end along axis 2 of a batch of one."""

    def __init__(self, sizes: Sizes, total: int) -> None:
        self.sizes, self.total = sizes, total
        self.ends = xp.cumulative_sum(sizes.values)
        if sizes.known is None:
            self.ends = bind(prims.checked_ids, self.ends, count=total + 1)
        self.starts = self.ends - sizes.values
        self._places: tuple[Tensor, Tensor] | None = None

    @classmethod
    def by_ends(cls, name: str, ends: Lengths, x: Tensor, count: int | None = None) -> Self:
        total = x.shape[2]
        if isinstance(ends, Tensor):
            ends = indices_of(name, ends, count or "B", beside=x)
            return cls(Sizes.of(name, xp.diff(xp.pad(ends, (1, 0))), None, total, x), total)
        cuts = [0, *_on_the_host(name, ends)]
        if len(cuts) < 2 or cuts != sorted(cuts) or cuts[-1] > total:
            raise ValueError(f"{name} is {cuts[1:]}; expected rising ends, up to {total}")
        if count not in (None, len(cuts) - 1):
            raise ValueError(f"{name} is {cuts[1:]}; expected {count} ends, one for each sequence")
        return cls(
            Sizes.of(name, [end - start for start, end in pairwise(cuts)], None, total, x), total
        )

    @classmethod
    def by_sizes(
        cls, name: str, sizes: Lengths, x: Tensor, count: int | None = None, most: int | None = None
    ) -> Self:
        total = x.shape[2]
        found = Sizes.of(name, sizes, count, min(total, most or total), x)
        if not found.values.size or sum(found.known or ()) > total:
            raise ValueError(
                f"{name} is {found.known}; expected lengths that sum to {total} at most"
            )
        return cls(found, total)

    def __len__(self) -> int:
        return self.ends.size

    @property
    def is_even(self) -> bool:
        """Whether the sequences are known to be equally long, and to leave no row over."""
        return self.sizes.known is not None and set(self.sizes.known) == {self.total / len(self)}

    def places(self) -> tuple[Tensor, Tensor]:
        """Each row's sequence, and its place there. Spare rows lie past the end of the last."""
        if self._places is None:
            rows = xp.arange(self.total, device=self.ends.device)
            owners = xp.searchsorted(self.ends[:-1], rows, side="right")
            self._places = owners, rows - xp.take(self.starts, owners)
        return self._places

    def padded(self, x: Tensor) -> Tensor:
        """With a sample for each sequence. What lies past a sequence's length is not its own."""
        if self.is_even:
            return x.reshape(x.shape[1], len(self), self.sizes.longest, x.shape[3]).transpose(
                1, 0, 2, 3
            )
        steps = xp.arange(self.sizes.longest, device=x.device)
        rows = self.starts[:, None] + xp.minimum(steps, self.sizes.values[:, None] - 1)
        return xp.take(x[0], xp.clip(rows, 0, self.total - 1), 1).transpose(1, 0, 2, 3)

    def packed(self, x: Tensor) -> Tensor:
        """Undoes `padded`, with zeros for spare rows."""
        by_steps = xp.swapaxes(x, 1, 2)
        if self.is_even:
            rows = by_steps.reshape(self.total, *by_steps.shape[2:])
        elif sum(self.sizes.known or ()) == self.total:
            rows = by_steps[self.places()]
        elif not x.shape[2]:
            rows = xp.zeros((self.total, *by_steps.shape[2:]), x.dtype, device=x.device)
        else:
            owners, steps = self.places()
            is_real = steps < xp.take(self.sizes.values, owners)
            rows = by_steps[owners, xp.where(is_real, steps, 0)]
            rows = xp.where(is_real.reshape(self.total, *[1] * (x.ndim - 2)), rows, 0)
        return xp.swapaxes(rows, 0, 1)[None]
