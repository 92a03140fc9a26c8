"""Consecutive groups of rows, such as each expert's tokens, whose sizes may be on the device."""

from itertools import accumulate
from typing import Any, NamedTuple, Self

import opwire.array_api as xp
from opwire.array_api.arguments import integers
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.torch_npu.operands import indices_of, nothing, of_kind, spread_over

# How a list describes its groups.
ENDS, SIZES, NUMBERED_SIZES = range(3)


def host_ends(name: str, listed: Any, kind: int, rows: int) -> list[int]:
    """0 and each group's end. A tensor is waited for."""
    numbers = integers(name, listed.tolist() if hasattr(listed, "tolist") else listed)
    ends = [0, *(accumulate(numbers) if kind == SIZES else numbers)]
    if ends != sorted(ends) or ends[-1] > rows:
        raise ValueError(
            f"{name} is {list(numbers)}; expected consecutive groups within {rows} rows"
        )
    return ends


class Groups(NamedTuple):
    ends: Tensor
    rows: int

    @classmethod
    def of(cls, name: str, listed: Any, kind: int, x: Tensor, count: int | None = None) -> Self:
        """Groups of the rows of `x`. `count` is how many there must be, if that is known."""
        if kind == NUMBERED_SIZES:
            pairs = indices_of(name, listed, "G", 2, beside=x)
            sizes = xp.scatter(
                nothing(x, dtypes.int64, (count or len(pairs),)),
                pairs[:, 0],
                pairs[:, 1],
                mode="add",
            )
            return cls(xp.cumulative_sum(sizes), len(x))
        if isinstance(listed, Tensor):
            numbers = indices_of(name, listed, "G", beside=x)
            ends = xp.cumulative_sum(numbers) if kind == SIZES else numbers
        else:
            ends = xp.asarray(
                host_ends(name, listed, kind, len(x))[1:], dtypes.int64, device=x.device
            )
        if count not in (None, ends.size):
            raise ValueError(f"{name} has {ends.size} groups; expected {count}")
        return cls(ends, len(x))

    def owners(self) -> Tensor:
        """Each row's group, or the number of groups for a row after the last."""
        return xp.searchsorted(
            self.ends, xp.arange(self.rows, device=self.ends.device), side="right"
        )

    def per_row(self, name: str, x: Tensor) -> Tensor:
        """Each row's own slice of `x`, which has one for each group. Spare rows get zeros."""
        if x.shape[:1] != self.ends.shape:
            raise ValueError(
                f"{name} has shape {x.shape}; expected {self.ends.size} groups on axis 0"
            )
        return xp.take(xp.pad(x, [(0, 1), *[(0, 0)] * (x.ndim - 1)]), self.owners(), 0)


def for_rows(x: Tensor, name: str, value: Tensor, groups: Groups | None) -> Tensor:
    """A number or a row of them, for all the rows of `x` or for each group, in the dtype of `x`."""
    factor = cast(of_kind(name, value, dtypes.REAL, beside=x), x.dtype)
    if groups is not None and groups.ends.size > 1:
        factor = groups.per_row(name, factor[:, None] if factor.ndim == 1 else factor)
    return spread_over(x, name, factor)
