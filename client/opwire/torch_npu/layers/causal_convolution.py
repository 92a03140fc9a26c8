"""A causal convolution of packed sequences, whose earlier tokens are kept in a cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import at_least, integer, require_choice
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, scalar, wide
from opwire.array_api.tensor import Tensor
from opwire.prims.core import require_rank
from opwire.torch_npu.attention.layouts import Packing
from opwire.torch_npu.attention.pages import write_tokens
from opwire.torch_npu.operands import (
    as_rows,
    indices_of,
    of_kind,
    shaped,
    target,
    wide_as,
    zero_or_one,
)
from opwire.torch_npu.signatures import operator, store

__all__ = ["npu_fused_causal_conv1d", "npu_fused_causal_conv1d_v2"]

_NULLABLE = "activation pad_slot_id run_mode residual_connection max_query_len block_size conv_mode"


class _History(NamedTuple):
    """Each sequence's tokens, after those that its cache holds."""

    new: Tensor
    cache: Tensor
    # For each sequence: the row of its first new token, and the slot after its last cached one.
    # That is 0 if it starts from zeros, as a negative slot gives them.
    starts: Tensor
    ends: Tensor

    def at(self, sequences: Tensor, places: Tensor) -> Tensor:
        """The tokens at `places`, which are negative for cached ones."""
        starts, slots = self.starts[sequences], self.ends[sequences] + xp.minimum(places, -1)
        old = bind(prims.gather_slots, self.cache, slots.reshape(slots.size))
        old = old.reshape(*slots.shape, old.shape[1])
        if not len(self.new):
            return old
        new = xp.take(self.new, xp.clip(starts + places, 0, len(self.new) - 1), 0)
        return xp.where(places[..., None] >= 0, new, old)


class _Call(NamedTuple):
    """The arguments that the two versions share."""

    x: Tensor
    weight: Tensor
    conv_states: Tensor
    query_start_loc: Tensor | None
    cache_indices: Tensor | None
    num_accepted_tokens: Tensor | None
    pad_slot_id: int
    residual_connection: int
    num_computed_tokens: Tensor | None
    block_idx_first_scheduled_token: Tensor | None
    block_idx_last_scheduled_token: Tensor | None
    initial_state_idx: Tensor | None
    block_size: int
    conv_mode: str

    def _each(self, name: str, sequences: Packing) -> Tensor:
        if getattr(self, name) is None:
            raise ValueError(f"{name} is None; expected a number for each sequence")
        return indices_of(name, getattr(self, name), len(sequences), beside=sequences.ends)

    def _sequences(self, x: Tensor) -> Packing:
        rows = as_rows(x)[None, None]
        if self.query_start_loc is not None:
            starts = indices_of("query_start_loc", self.query_start_loc, "B + 1", beside=x)
            return Packing.by_ends("query_start_loc", starts[1:], rows)
        if x.ndim == 2:
            raise ValueError("query_start_loc is None; expected it, or an x with 3 axes")
        return Packing.by_sizes("x", [x.shape[1]] * len(x), rows)

    def _lines(self, sequences: Packing) -> tuple[Tensor, Tensor, Tensor | None]:
        """The line of the cache that each reads, the one that it writes, and any table of them."""
        own = xp.arange(len(sequences), device=sequences.ends.device)
        names = [name for name in self._fields if "_idx" in name]
        if all(getattr(self, name) is None for name in names):
            lines = own if self.cache_indices is None else self._each("cache_indices", sequences)
            return lines, lines, None
        if self.cache_indices is None:
            raise ValueError("cache_indices is None; expected a line for each block")
        table = indices_of("cache_indices", self.cache_indices, len(own), "blocks", beside=own)
        _, last, initial = (self._each(name, sequences) for name in names)
        return table[own, initial], table[own, last], table

    def _block_ends(self, sequences: Packing, table: Tensor) -> tuple[Tensor, Tensor]:
        """For each block, the place where it ends, and whether this call fills it and goes on."""
        first, last, computed = (
            self._each(name, sequences)[:, None]
            for name in (
                "block_idx_first_scheduled_token",
                "block_idx_last_scheduled_token",
                "num_computed_tokens",
            )
        )
        size, lengths = at_least(2, "block_size", self.block_size), sequences.sizes.values[:, None]
        blocks = xp.arange(table.shape[1], device=table.device)
        in_last = (computed + lengths - 1) % size + 1
        return lengths - in_last - (last - 1 - blocks) * size, (first <= blocks) & (blocks < last)

    def _convolved(
        self, history: _History, sequences: Packing, taps: Tensor, is_real: Tensor
    ) -> Tensor:
        x, reach, (owners, steps) = history.new, len(taps) - 1, sequences.places()
        is_used = xp.take(is_real, owners) & (steps < xp.take(sequences.sizes.values, owners))
        is_silent = None
        if self.conv_mode == "pangu":
            computed = xp.take(self._each("num_computed_tokens", sequences), owners)
            is_silent = computed + steps < reach
        is_residual = zero_or_one("residual_connection", self.residual_connection)

        def results(rows: Tensor | slice, earlier: Sequence[Tensor]) -> Tensor:
            """For `rows`, given the tokens that are one place before them, two, and so on."""
            own = x[rows]
            y = wide(own) * taps[reach]
            for back, tokens in enumerate(earlier, 1):
                y = y + wide(tokens) * taps[reach - back]
            y = y if is_silent is None else xp.where(is_silent[rows][:, None], 0, y)
            y = y + wide(own) if is_residual else y
            return xp.where(is_used[rows][:, None], cast(y, x.dtype), own)

        def from_history(rows: Tensor | slice) -> Tensor:
            backs = xp.arange(1, len(taps), device=x.device)[:, None]
            return results(rows, xp.unstack(history.at(owners[rows], steps[rows] - backs)))

        if len(x) <= 2 * reach * len(sequences):
            return from_history(slice(None))
        # Only a sequence's first tokens look into its cache. The others follow theirs in `x`.
        y = xp.empty_like(x)
        y[reach:] = results(slice(reach, None), [x[reach - n : -n] for n in range(1, len(taps))])
        firsts = sequences.starts[:, None] + xp.arange(reach, device=x.device)
        firsts = xp.minimum(firsts, len(x) - 1).reshape(firsts.size)
        y[firsts] = from_history(firsts)
        return y

    def run(self) -> Tensor:
        require_choice("conv_mode", self.conv_mode, ("default", "pangu"))
        tokens = of_kind("x", self.x)
        require_rank("x", tokens.layout.spec, 2, 3)
        x, sequences = as_rows(tokens), self._sequences(tokens)
        taps = wide_as(x, "weight", self.weight, "K", x.shape[1])
        states = target("conv_states", self.conv_states)
        shaped("conv_states", states, "lines", "C", x.shape[1], kinds=frozenset({x.dtype}))
        reach, room = len(taps) - 1, states.shape[1]
        if not 1 <= reach <= room:
            raise ValueError(f"weight has {len(taps)} taps; expected 2 to {room + 1}")

        read, written, table = self._lines(sequences)
        is_real = read != integer("pad_slot_id", self.pad_slot_id)
        read = bind(prims.checked_ids, xp.where(is_real, read, 0), count=len(states))
        held, is_fresh = scalar(room, read.dtype), None
        if self.num_computed_tokens is not None:
            is_fresh = self._each("num_computed_tokens", sequences) == 0
        if self.num_accepted_tokens is not None:
            spare = self._each("num_accepted_tokens", sequences) - 1
            spare = xp.where(is_real if is_fresh is None else is_real & ~is_fresh, spare, 0)
            held = reach + bind(prims.checked_ids, spare, count=room - reach + 1)
        cached_ends = read * room + held
        if is_fresh is not None:
            held, cached_ends = xp.where(is_fresh, reach, held), xp.where(is_fresh, 0, cached_ends)
        history = _History(x, states, sequences.starts, cached_ends)
        y = self._convolved(history, sequences, taps, is_real)

        # A line's slots end with the latest token, so they are counted back from there.
        behind = xp.arange(-room, 0, device=x.device)
        places = sequences.sizes.values[:, None] + behind
        slots = xp.where(places >= -held[..., None], (written[:, None] + 1) * room + behind, -1)
        if table is not None:
            ends, is_full = (z[..., None] for z in self._block_ends(sequences, table))
            full = xp.where(is_full, (table[..., None] + 1) * room + behind[-reach:], -1)
            places = xp.concat([places, (ends + behind[-reach:]).reshape(len(table), -1)], 1)
            slots = xp.concat([slots, full.reshape(len(table), -1)], 1)
        kept = history.at(xp.arange(len(sequences), device=x.device)[:, None], places)
        slots = xp.where(is_real[:, None], slots, -1).reshape(-1)
        write_tokens(("cache_indices", slots), False, conv_states=(states, as_rows(kept)))
        return y.reshape(tokens.shape)

    @classmethod
    def among(cls, arguments: dict[str, Any]) -> Self:
        return cls(*[arguments[name] for name in cls._fields])


@operator(writes="conv_states", nullable=_NULLABLE, unsupported="bias activation")
def npu_fused_causal_conv1d(
    x: Tensor,
    weight: Tensor,
    conv_states: Tensor,
    *,
    query_start_loc: Tensor | None = None,
    cache_indices: Tensor | None = None,
    initial_state_mode: Tensor | None = None,
    bias: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    activation: str = "None",
    pad_slot_id: int = -1,
    run_mode: int = 0,
    residual_connection: int = 0,
    max_query_len: int = -1,
    num_computed_tokens: Tensor | None = None,
    block_idx_first_scheduled_token: Tensor | None = None,
    block_idx_last_scheduled_token: Tensor | None = None,
    initial_state_idx: Tensor | None = None,
    block_size: int = 128,
    conv_mode: str = "default",
) -> Tensor:
    """A depthwise convolution by (K, D) taps, of (B, S, D) tokens or of packed (T, D) ones.

    A sequence goes on from its line of the (lines, C, D) `conv_states`, which then gets its latest
    tokens. If `num_computed_tokens` is 0, it goes on from zeros. `num_accepted_tokens` says how
    many of the last call's guesses count. The tokens of a line `pad_slot_id` come back unchanged.

    For prefix caching, `cache_indices` has a line for each block, and each block that is filled
    gets its last tokens. Mode "pangu" gives zeros until a sequence has K tokens.
    """
    return _Call.among(locals()).run()


@operator(writes="x conv_states", nullable=_NULLABLE, unsupported="bias activation")
def npu_fused_causal_conv1d_v2(
    x: Tensor,
    weight: Tensor,
    conv_states: Tensor,
    *,
    query_start_loc: Tensor | None = None,
    cache_indices: Tensor | None = None,
    initial_state_mode: Tensor | None = None,
    bias: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    activation: str = "None",
    pad_slot_id: int = -1,
    run_mode: int = 0,
    residual_connection: int = 0,
    max_query_len: int = -1,
    num_computed_tokens: Tensor | None = None,
    block_idx_first_scheduled_token: Tensor | None = None,
    block_idx_last_scheduled_token: Tensor | None = None,
    initial_state_idx: Tensor | None = None,
    block_size: int = 128,
    conv_mode: str = "default",
) -> None:
    """`npu_fused_causal_conv1d`, written into `x`."""
    store("x", target("x", x), _Call.among(locals()).run())
