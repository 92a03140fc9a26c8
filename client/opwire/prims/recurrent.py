"""Recurrences over a whole sequence: a recurrent layer, its two linearisations, and CTC.

A layer runs in one direction. T is the number of steps, B the batch and H the hidden size. Gates
lie side by side along the last axis, in blocks of H:

    tanh, logistic, relu   z, of which the new h is that function; `slope` is relu's below zero
    lstm                   input, forget, candidate, output
    gru                    update, reset, candidate; the reset gate scales h before its product
    lbr_gru                the same, but it scales a fourth block: that product plus its own bias

`reset_first` swaps a GRU's first two blocks. States are h and, for an LSTM, c after it. A history
of them has T + 1 entries in the order of time, so the initial state is first, or last in `reverse`.
Where the (T, B, H) `mask` is zero, a step keeps the state.
"""

from typing import NamedTuple

from opwire.prims import dtypes
from opwire.prims.core import (
    primitive,
    require_dtype,
    require_rank,
    require_same_dtype,
    require_shape,
)
from opwire.prims.layout import Layout, Spec
from opwire.prims.work import PER_STEP


class Cell(NamedTuple):
    """How many blocks a cell's weights have, how many its bias and gates, and how many states."""

    products: int
    blocks: int
    states: int


CELLS = {
    "tanh": Cell(1, 1, 1),
    "logistic": Cell(1, 1, 1),
    "relu": Cell(1, 1, 1),
    "lstm": Cell(4, 4, 2),
    "gru": Cell(3, 3, 1),
    "lbr_gru": Cell(3, 4, 1),
}


def _checked(cell: str, **operands: Spec | None) -> dict[str, Spec]:
    """The spec of every kind of operand, given some. The first is a sequence."""
    if cell not in CELLS:
        raise ValueError(f"cell is {cell!r}; expected one of {', '.join(CELLS)}")
    given = {name: x for name, x in operands.items() if x is not None}
    name, sequence = next(iter(given.items()))
    require_dtype(name, sequence, frozenset({dtypes.float32, dtypes.float64}))
    require_same_dtype(**given)
    require_rank(name, sequence, 3, 3)
    require_rank("weight", given["weight"], 2, 2)
    (steps, batch, _), hidden = sequence.shape, given["weight"].shape[0]
    products, blocks, states = CELLS[cell]
    shapes = {
        "projected": (steps, batch, products * hidden),
        "weight": (hidden, products * hidden),
        "bias": (blocks * hidden,),
        "initial": (states, batch, hidden),
        "mask": (steps, batch, hidden),
        **dict.fromkeys(("history", "cotangent"), (states, steps + 1, batch, hidden)),
        **dict.fromkeys(("gates", "drive"), (steps, batch, blocks * hidden)),
    }
    for name, x in given.items():
        require_shape(name, x, shapes[name])
    return {name: Spec(sequence.dtype, shape) for name, shape in shapes.items()}


def _recur_work(sequence: Layout, weight: Layout) -> int:
    steps, batch, _ = sequence.shape
    return steps * (batch * weight.size + PER_STEP)


@primitive(work=lambda steps, initial, weight, *_, **__: _recur_work(steps, weight))
def recur(
    projected: Spec,
    initial: Spec,
    weight: Spec,
    bias: Spec,
    mask: Spec | None = None,
    *,
    cell: str,
    slope: float,
    reset_first: bool,
    reverse: bool,
) -> tuple[Spec, Spec]:
    """The history and the gates, given the inputs' product with their own weights.

    Gates are given after their activation, but for z, and count as constants in derivatives.
    """
    specs = _checked(
        cell, projected=projected, initial=initial, weight=weight, bias=bias, mask=mask
    )
    return specs["history"], specs["gates"]


@primitive(work=lambda steps, initial, weight, *_, **__: _recur_work(steps, weight))
def recur_tangent(
    drive: Spec,
    initial: Spec,
    weight: Spec,
    history: Spec,
    gates: Spec,
    mask: Spec | None = None,
    *,
    cell: str,
    slope: float,
    reset_first: bool,
    reverse: bool,
) -> Spec:
    """How the history moves as the initial state does, and as `drive` adds to each block's sum."""
    return _checked(
        cell, drive=drive, initial=initial, weight=weight, history=history, gates=gates, mask=mask
    )["history"]


@primitive(work=lambda _, weight, history, gates, *__, **___: _recur_work(gates, weight))
def recur_cotangent(
    cotangent: Spec,
    weight: Spec,
    history: Spec,
    gates: Spec,
    mask: Spec | None = None,
    *,
    cell: str,
    slope: float,
    reset_first: bool,
    reverse: bool,
) -> tuple[Spec, Spec]:
    """The transpose of `recur_tangent`: backpropagation through time."""
    specs = _checked(
        cell, gates=gates, cotangent=cotangent, weight=weight, history=history, mask=mask
    )
    return specs["drive"], specs["initial"]


@primitive(work=lambda emitted, *_, **__: PER_STEP * emitted.shape[0])
def ctc_paths(emitted: Spec, skips: Spec) -> Spec:
    """The log-probability of being in each state after 0, 1, 2 and up to all of the frames.

    `emitted` has the (frames, batch, states) log-probabilities. Paths start in state 0. In a frame
    they stay, move on by one, or move by two. That adds the new state's entry in `skips`, which
    is (1, batch, states) and holds 0 or -inf.
    """
    require_dtype("emitted", emitted, dtypes.FLOATING - dtypes.HALF)
    require_rank("emitted", emitted, 3, 3)
    require_same_dtype(emitted=emitted, skips=skips)
    require_shape("skips", skips, (1, *emitted.shape[1:]))
    return Spec(emitted.dtype, (emitted.shape[0] + 1, *emitted.shape[1:]))


@primitive(work=lambda query, key, value, *_, **__: 4 * value.size * query.shape[2])
def gated_delta(
    query: Spec,
    key: Spec,
    value: Spec,
    rates: Spec,
    decays: Spec,
    states: Spec,
    ends: Spec,
    *,
    keeps_all: bool,
) -> tuple[Spec, Spec]:
    """The gated delta rule on (T, heads, features) tokens, whose sequences stop at `ends`.

    Each sequence and head of `value` has a (value features, key features) state S. A token makes
    it S · diag(decay), adds rate · (value - S · key) ⊗ key, and gives S · query. Consecutive heads
    share one of the query and key. The second result is the state after each sequence, or with
    `keeps_all` after each token. Tokens after the last sequence give zeros.
    """
    require_dtype("query", query, dtypes.FLOATING - dtypes.HALF)
    require_same_dtype(query=query, key=key, value=value, rates=rates, decays=decays, states=states)
    require_dtype("ends", ends, frozenset({dtypes.int64}))
    for name, x, rank in (("query", query, 3), ("value", value, 3), ("ends", ends, 1)):
        require_rank(name, x, rank, rank)
    (tokens, shared, depth), (_, heads, width) = query.shape, value.shape
    if not shared or heads % shared:
        raise ValueError(f"key has {shared} heads; expected a divisor of the value's {heads}")
    require_shape("key", key, query.shape)
    require_shape("value", value, (tokens, heads, width))
    require_shape("rates", rates, (tokens, heads))
    require_shape("decays", decays, (tokens, heads, depth))
    require_shape("states", states, (ends.size, heads, width, depth))
    return value, Spec(query.dtype, (tokens if keeps_all else ends.size, heads, width, depth))
