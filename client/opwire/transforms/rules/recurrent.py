from collections.abc import Sequence
from typing import Any

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind, bind_all
from opwire.array_api.tensor import Tensor
from opwire.prims.core import Primitive
from opwire.prims.layout import Spec
from opwire.transforms.batching import Batch, batch_rule
from opwire.transforms.forward import jvp_rule
from opwire.transforms.reverse import transpose_rule
from opwire.transforms.rules.composite import composite
from opwire.transforms.rules.families import (
    Tangents,
    empty_batch,
    merged,
    no_batching,
    no_derivative,
    or_zero,
    split,
    total,
    zero,
)


def _product(sequence: Tensor, matrix: Tensor) -> Tensor:
    """As one tall product, whose transpose needs no sum over the steps."""
    steps, batch, hidden = sequence.shape
    return (sequence.reshape(steps * batch, hidden) @ matrix).reshape(steps, batch, matrix.shape[1])


def _weight_drive(
    dweight: Tensor, h: Tensor, gates: Tensor, cell: str, reset_first: bool
) -> Tensor:
    """What a change of the weights adds to each block, where `h` is the state before each step."""
    if cell not in ("gru", "lbr_gru"):
        return _product(h, dweight)
    hidden = len(dweight)
    gating, candidate = _product(h, dweight[:, : 2 * hidden]), dweight[:, 2 * hidden :]
    if cell == "lbr_gru":
        return xp.concat([gating, zero(h), _product(h, candidate)], -1)
    reset = gates[..., :hidden] if reset_first else gates[..., hidden : 2 * hidden]
    return xp.concat([gating, _product(reset * h, candidate)], -1)


@jvp_rule(prims.recur)
def _recur_jvp(tangents: Tangents, *inputs: Tensor, out: Sequence[Tensor], **attrs: Any) -> Any:
    dprojected, dinitial, dweight, dbias = tangents[:4]
    (_, initial, weight, _, *mask), (history, gates) = inputs, out
    h = history[0, 1:] if attrs["reverse"] else history[0, :-1]
    if dprojected is not None and attrs["cell"] == "lbr_gru":
        dprojected = xp.concat([dprojected, zero(h)], -1)
    if dweight is not None:
        dweight = _weight_drive(dweight, h, gates, attrs["cell"], attrs["reset_first"])
    drive = total(dprojected, dweight, dbias)
    if drive is None and dinitial is None:
        return None
    moved = xp.broadcast_to(or_zero(drive, gates), gates.shape), or_zero(dinitial, initial)
    return [bind(prims.recur_tangent, *moved, weight, history, gates, *mask, **attrs), None]


def _linear_in_first(count: int, primitive: Primitive) -> None:
    @jvp_rule(primitive)
    def rule(tangents: Tangents, *inputs: Tensor, out: Any, **attrs: Any) -> Any:
        if any(tangent is not None for tangent in tangents[count:]):
            raise TypeError("a recurrent layer has no second derivative; only its first is defined")
        moved = map(or_zero, tangents[:count], inputs)
        found = bind_all(primitive, [*moved, *inputs[count:]], attrs)
        return found[0] if len(found) == 1 else found


_linear_in_first(2, prims.recur_tangent)
_linear_in_first(1, prims.recur_cotangent)


@transpose_rule(prims.recur_tangent)
def _jvp_transpose(
    cotangent: Tensor, drive: Spec, initial: Spec, *saved: Tensor, **attrs: Any
) -> Tangents:
    return [*bind_all(prims.recur_cotangent, [cotangent, *saved], attrs), *[None] * len(saved)]


@transpose_rule(prims.recur_cotangent)
def _vjp_transpose(given: Tangents, _: Spec, *saved: Tensor, **attrs: Any) -> Tangents:
    history, gates = saved[1:3]
    moved = or_zero(given[0], gates), or_zero(given[1], history[:, 0])
    return [bind(prims.recur_tangent, *moved, *saved, **attrs), *[None] * len(saved)]


def _batched(primitive: Primitive, *parameters: int) -> None:
    """Every operand but the `parameters` has the layer's own batch as its last axis but one."""

    @batch_rule(primitive)
    def rule(batch: Batch, *inputs: Tensor, **attrs: Any) -> list[Tensor]:
        stacks = batch.everywhere(*inputs)
        if not batch.size:
            return empty_batch(primitive, batch, *inputs, **attrs)
        if any(batch.has_axis[place] for place in parameters):  # then each is a layer of its own
            layers = [bind_all(primitive, [x[n] for x in stacks], attrs) for n in range(batch.size)]
            return [xp.stack(results) for results in zip(*layers, strict=True)]
        joined = [
            inputs[place] if place in parameters else merged(x, x.ndim - 3)
            for place, x in enumerate(stacks)
        ]
        rows = stacks[0].shape[-2]
        return [split(x, batch.size, rows, x.ndim - 2) for x in bind_all(primitive, joined, attrs)]


_batched(prims.recur, 2, 3)
_batched(prims.recur_tangent, 2)
_batched(prims.recur_cotangent, 1)


no_batching(prims.ctc_paths, "put the batch among the sequences")
no_derivative(prims.ctc_paths, "the loss's gradient comes from the same recurrence, run backwards")


@composite(prims.gated_delta)
def _gated_delta(*inputs: Tensor, keeps_all: bool) -> tuple[Tensor, Tensor]:
    query, key, value, rates, decays, states, ends = inputs
    query, key = (xp.repeat(x, value.shape[1] // x.shape[1], 1) for x in (query, key))
    before = xp.arange(len(query), device=query.device)[:, None] < ends
    # Every sequence takes every token's step, and only the token's own keeps it.
    owns = (before & (xp.cumulative_sum(before, 1) == 1))[..., None, None, None]
    kept = [xp.zeros((0, *states.shape[1:]), states.dtype, device=states.device)]
    for t in range(len(query)):
        faded, written = states * decays[t][:, None], key[t][:, None]
        step = rates[t][:, None] * (value[t] - xp.sum(faded * written, -1))
        states = xp.where(owns[t], faded + step[..., None] * written, states)
        kept.append(xp.sum(xp.where(owns[t], states, 0), 0, keepdims=True))
    after_each = xp.concat(kept)
    return xp.sum(after_each * query[:, :, None], -1), after_each if keeps_all else states
