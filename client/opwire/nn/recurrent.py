"""The recurrent layer that every front end stands on. `prims.recurrent` describes its cells."""

from collections.abc import Sequence
from typing import NamedTuple

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind_all
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.prims.dtypes import accumulator
from opwire.prims.recurrent import CELLS


class Unrolled(NamedTuple):
    """Views of a layer's results, in the dtype that it computed in."""

    # h and, for an LSTM, c: after each step (T, B, H), and after the last one taken (B, H).
    states: list[Tensor]
    final: list[Tensor]
    # (T, B, blocks, H). No derivative passes through these.
    gates: Tensor


def recurrent_layer(
    x: Tensor,
    initial: Sequence[Tensor],
    input_weight: Tensor,
    hidden_weight: Tensor,
    bias: Tensor,
    *,
    cell: str,
    mask: Tensor | None = None,
    reverse: bool = False,
    slope: float = 0.0,
    reset_first: bool = False,
) -> Unrolled:
    """Run a cell over `x`, which is (T, B, I). The weights have their input axis first.

    A step keeps the state where the boolean `mask`, which broadcasts to (T, B, H), is false.
    """
    dtype = accumulator(x.dtype)
    (steps, batch, width), hidden = x.shape, len(hidden_weight)
    masks = []
    if mask is not None:
        # Padding may hold anything, and a NaN in it would reach the weights' gradients.
        x = xp.where(xp.any(mask, axis=-1, keepdims=True), x, 0)
        masks.append(xp.broadcast_to(cast(mask, dtype), (steps, batch, hidden)))
    projected = cast(x, dtype).reshape(steps * batch, width) @ cast(input_weight, dtype)
    operands = [
        projected.reshape(steps, batch, input_weight.shape[1]),
        xp.stack([cast(state, dtype) for state in initial]),
        cast(hidden_weight, dtype),
        cast(bias, dtype),
    ]
    attrs = {"cell": cell, "slope": slope, "reset_first": reset_first, "reverse": reverse}
    history, gates = bind_all(prims.recur, operands + masks, attrs)
    taken, last = (slice(-1), 0) if reverse else (slice(1, None), -1)
    return Unrolled(
        [history[kind, taken] for kind in range(len(initial))],
        [history[kind, last] for kind in range(len(initial))],
        gates.reshape(steps, batch, CELLS[cell].blocks, hidden),
    )
