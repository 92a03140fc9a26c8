from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import expit

from opwire import prims
from opwire_kernels.arrays import Array
from opwire_kernels.reference.products import group_slices
from opwire_kernels.reference.stoppable import checked, matrix_product
from opwire_kernels.table import kernel, wide_copies

_GRUS = ("gru", "lbr_gru")
# A step holds a few arrays, each no larger than the largest operand.
_TEMPORARIES = wide_copies(4)


def _steps(count: int, reverse: bool) -> Iterator[tuple[int, int, int]]:
    """Each step's time, and where the history has the state before it and after it."""
    if reverse:
        return ((t, t + 1, t) for t in checked(reversed(range(count))))
    return ((t, t, t + 1) for t in checked(range(count)))


def _blocks(x: Array, hidden: int, cell: str, reset_first: bool) -> list[Array]:
    """Views of the blocks, with a GRU's update gate first."""
    blocks = np.split(x, x.shape[-1] // hidden, -1)
    return [blocks[1], blocks[0], *blocks[2:]] if reset_first and cell in _GRUS else blocks


def _activation(z: Array, cell: str, slope: float) -> Any:
    if cell == "relu":
        return np.where(z > 0, z, slope * z) if slope else np.maximum(z, 0)
    return np.tanh(z) if cell == "tanh" else expit(z)


def _derivative(z: Array, cell: str, slope: float) -> Any:
    if cell == "relu":
        return np.where(z > 0, 1, z.dtype.type(slope))
    y = _activation(z, cell, slope)
    return 1 - y * y if cell == "tanh" else y * (1 - y)


def _masked(mask: Array | None, t: int, live: Any, kept: Any) -> Any:
    return live if mask is None else np.where(mask[t] != 0, live, kept)


@kernel(prims.recur, temporaries=_TEMPORARIES)
def recur(
    projected: Array,
    initial: Array,
    weight: Array,
    bias: Array,
    mask: Array | None = None,
    *,
    out: tuple[Array, Array],
    cell: str,
    slope: float,
    reset_first: bool,
    reverse: bool,
) -> None:
    history, gates = out
    form = len(weight), cell, reset_first
    weights = _blocks(weight, *form)
    history[:, -1 if reverse else 0] = initial
    gates[...] = bias
    gates[..., : projected.shape[-1]] += projected
    for t, before, after in _steps(len(gates), reverse):
        h, z = history[0, before], _blocks(gates[t], *form)
        if cell in _GRUS:
            update, reset = (expit(z[g] + matrix_product(h, weights[g]), out=z[g]) for g in (0, 1))
            if cell == "gru":
                z[2] += matrix_product(reset * h, weights[2])
            else:
                z[3] += matrix_product(h, weights[2])
                z[2] += reset * z[3]
            new = [update * h + (1 - update) * np.tanh(z[2], out=z[2])]
        elif cell == "lstm":
            gates[t] += matrix_product(h, weight)
            i, f, j, o = ((np.tanh if g == 2 else expit)(z[g], out=z[g]) for g in range(4))
            c = f * history[1, before] + i * j
            new = [o * np.tanh(c), c]
        else:
            gates[t] += matrix_product(h, weight)
            new = [_activation(gates[t], cell, slope)]
        history[:, after] = _masked(mask, t, new, history[:, before])


@kernel(prims.recur_tangent, temporaries=_TEMPORARIES)
def recur_tangent(
    drive: Array,
    initial: Array,
    weight: Array,
    history: Array,
    gates: Array,
    mask: Array | None = None,
    *,
    out: Array,
    cell: str,
    slope: float,
    reset_first: bool,
    reverse: bool,
) -> None:
    form = len(weight), cell, reset_first
    weights = _blocks(weight, *form)
    out[:, -1 if reverse else 0] = initial
    for t, before, after in _steps(len(gates), reverse):
        h, dh = history[0, before], out[0, before]
        if cell in _GRUS:
            (u, r, o, *m), dz = _blocks(gates[t], *form), _blocks(drive[t], *form)
            du, dr = (
                (dz[g] + matrix_product(dh, weights[g])) * y * (1 - y) for g, y in enumerate((u, r))
            )
            if cell == "gru":
                inner = matrix_product(dr * h + r * dh, weights[2])
            else:
                inner = dr * m[0] + r * (dz[3] + matrix_product(dh, weights[2]))
            new = [du * (h - o) + u * dh + (1 - u) * (1 - o * o) * (dz[2] + inner)]
        elif cell == "lstm":
            (i, f, j, o), dz = (
                _blocks(gates[t], *form),
                _blocks(drive[t] + matrix_product(dh, weight), *form),
            )
            dc = f * (out[1, before] + dz[1] * (1 - f) * history[1, before])
            dc += i * (dz[0] * (1 - i) * j + dz[2] * (1 - j * j))
            squashed = np.tanh(history[1, after])
            new = [o * (dz[3] * (1 - o) * squashed + (1 - squashed * squashed) * dc), dc]
        else:
            new = [(drive[t] + matrix_product(dh, weight)) * _derivative(gates[t], cell, slope)]
        out[:, after] = _masked(mask, t, new, out[:, before])


@kernel(prims.recur_cotangent, temporaries=_TEMPORARIES)
def recur_cotangent(
    cotangent: Array,
    weight: Array,
    history: Array,
    gates: Array,
    mask: Array | None = None,
    *,
    out: tuple[Array, Array],
    cell: str,
    slope: float,
    reset_first: bool,
    reverse: bool,
) -> None:
    drive, carried = out
    form = len(weight), cell, reset_first
    weights = _blocks(weight, *form)
    carried[...] = 0
    for t, after, before in _steps(len(gates), not reverse):
        arrived = carried + cotangent[:, after]
        live = _masked(mask, t, arrived, 0)
        carried[...] = _masked(mask, t, 0, arrived)
        h, dh, dz = history[0, before], live[0], _blocks(drive[t], *form)
        if cell in _GRUS:
            u, r, o, *m = _blocks(gates[t], *form)
            dz[0][...] = dh * (h - o) * u * (1 - u)
            dz[2][...] = dh * (1 - u) * (1 - o * o)
            if cell == "gru":
                scaled = matrix_product(dz[2], weights[2].T)
                dr, inner = scaled * h, scaled * r
            else:
                dz[3][...] = dz[2] * r
                dr, inner = dz[2] * m[0], matrix_product(dz[3], weights[2].T)
            dz[1][...] = dr * r * (1 - r)
            carried[0] += (
                dh * u
                + inner
                + matrix_product(dz[0], weights[0].T)
                + matrix_product(dz[1], weights[1].T)
            )
            continue
        if cell == "lstm":
            i, f, j, o = _blocks(gates[t], *form)
            squashed = np.tanh(history[1, after])
            dc = live[1] + dh * o * (1 - squashed * squashed)
            dz[0][...] = dc * j * i * (1 - i)
            dz[1][...] = dc * history[1, before] * f * (1 - f)
            dz[2][...] = dc * i * (1 - j * j)
            dz[3][...] = dh * squashed * o * (1 - o)
            carried[1] += dc * f
        else:
            drive[t] = dh * _derivative(gates[t], cell, slope)
        carried[0] += matrix_product(drive[t], weight.T)
    carried += cotangent[:, -1 if reverse else 0]


@kernel(prims.ctc_paths, temporaries=lambda _, skips, *, out: 32 * skips.size)
def ctc_paths(emitted: Array, skips: Array, *, out: Array) -> None:
    out[0], out[0, :, 0] = -np.inf, 0
    for frame, before, after in checked(zip(emitted, out, out[1:], strict=False)):
        arriving = before.copy()
        arriving[:, 1:] = np.logaddexp(before[:, 1:], before[:, :-1])
        skipping = before[:, :-2] + skips[0, :, 2:]
        arriving[:, 2:] = np.logaddexp(arriving[:, 2:], skipping)
        after[...] = arriving + frame


@kernel(prims.gated_delta, temporaries=wide_copies(3))
def gated_delta(*inputs: Array, out: tuple[Array, Array], keeps_all: bool) -> None:
    (query, key, value, rates, decays, states, ends), (results, kept) = inputs, out
    *sequences, spare = group_slices(ends, len(query))
    query, key = (np.repeat(x, value.shape[1] // x.shape[1], 1) for x in (query, key))
    results[spare] = 0
    if keeps_all:
        kept[spare] = 0
    for number, rows in enumerate(sequences):
        state = states[number]
        for t in checked(range(rows.start, rows.stop)):
            state = state * decays[t][:, None]
            step = rates[t][:, None] * (value[t] - np.einsum("hvk,hk->hv", state, key[t]))
            state += step[..., None] * key[t][:, None]
            results[t] = np.einsum("hvk,hk->hv", state, query[t])
            if keeps_all:
                kept[t] = state
        if not keeps_all:
            kept[number] = state
