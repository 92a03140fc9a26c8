"""Plans csrc/kernels/layers/attention.c and attention_backward.c."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire.prims.layout import Layout, Shape
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.native import (
    LANES,
    MULTIPLIES_PAIRS,
    THREADS,
    Constants,
    ceil_div,
    checked,
    launch,
)
from opwire_kernels.cpu.pieces import LEAST_CUT, PIECE, in_pieces
from opwire_kernels.cpu.staging import plain, staged
from opwire_kernels.reference.attention import paged_limits
from opwire_kernels.table import Plan, tuned

_C = Constants("attention")
_FORMATS = {dtypes.float32: _C.FLOAT32, dtypes.float16: _C.FLOAT16, dtypes.bfloat16: _C.BFLOAT16}
_MASK_FORMATS = {**_FORMATS, dtypes.bool_: _C.BOOLEAN}
_MOST_KEYS = 2**31 - 1


def _steps(x: Layout, rank: int) -> Shape:
    """The strides of `x` as it is broadcast to `rank` axes, padded to four."""
    own = (0 if extent == 1 else step for extent, step in zip(x.shape, x.strides, strict=True))
    return (*[0] * (rank - len(x.shape)), *own, *[0] * (4 - rank))


def _pitches(query: Layout, value: Layout) -> list[int]:
    """The depth and the width, in whole vectors."""
    return [ceil_div(x.shape[3], LANES) * LANES for x in (query, value)]


def _thread_floats(query: Layout, value: Layout) -> int:
    depth, width = _pitches(query, value)
    return _C.ROWS * (depth + width + _C.KEYS) + _C.KEYS * max(depth, width)


def _pairs(query: Layout) -> bool:
    return MULTIPLIES_PAIRS and query.dtype is dtypes.bfloat16


def _fields(inputs: Sequence[Layout], scale: float) -> dict[str, Any]:
    query, key, value, first, end, *masks = inputs
    (_, heads, queries, depth), (_, groups, keys, width) = query.shape, value.shape
    mask = masks[0] if masks else first
    strides = [_steps(x, 4) for x in (query, key, value, mask)] + [_steps(first, 2), _steps(end, 2)]
    return {
        "strides": np.array(strides, np.int64),
        "format": _FORMATS[query.dtype],
        "mask_format": _MASK_FORMATS[mask.dtype] if masks else _C.NO_MASK,
        "groups": groups,
        "sharing": heads // groups,
        "queries": queries,
        "keys": keys,
        "depth": depth,
        "width": width,
        "blocks": ceil_div(heads // groups * queries, _C.ROWS),
        "scale": scale,
    }


def _cost(query: Layout, key: Layout, value: Layout) -> int:
    scores = math.prod(query.shape[:3]) * key.shape[2]
    return scores * (key.shape[3] + value.shape[3]) // 16 + key.size + value.size


def _by_samples(
    primitive: Primitive, inputs: Sequence[Layout], out: tuple[Layout, ...], scale: float
) -> Plan | None:
    """The reference kernel on a few samples at a time, which then stay in the cache."""
    batch, size = out[0].shape[0], max(x.size for x in inputs)
    step = max(PIECE * batch // size, 1)
    if size < LEAST_CUT or step >= batch:
        return None
    # The limits have two axes and the mask four, less any that they are broadcast along.
    limits = 3 if primitive is prims.attention else 7
    missing = [rank - x.ndim for rank, x in zip((2, 2, 4), inputs[limits:], strict=False)]
    missing = [0] * limits + missing + [0] * len(out)
    return in_pieces(primitive, inputs, out, {"scale": scale}, (batch,), {0: step}, missing)


@tuned(prims.attention)
def _attention(*inputs: Layout, out: tuple[Layout, ...], scale: float) -> Plan | None:
    query, key, value = inputs[:3]
    batch, groups, keys, _ = key.shape
    if query.dtype is dtypes.float64:
        return _by_samples(prims.attention, inputs, out, scale)
    if query.dtype not in _FORMATS or keys > _MOST_KEYS or not all(x.contiguous for x in out):
        return None
    fields, floats = _fields(inputs, scale), _thread_floats(query, value)
    work = (batch * groups * fields["blocks"], _cost(query, key, value))
    attend = launch("attention", *work, thread_scratch=floats, pairs=_pairs(query), **fields)

    def run(*arrays: Array, out: tuple[Array, ...], scratch: Array) -> None:
        # Without a mask, the last limit fills its place and is not read as one.
        attend(*arrays[:5], arrays[-1], *out, scratch)

    return Plan(run, 4 * floats * THREADS)


@tuned(prims.paged_attention)
def _paged_attention(
    *inputs: Layout, out: Layout, scale: float, causal: bool, window: int
) -> Plan | None:
    query, key, value = (x.permuted((0, 2, 1, 3)) for x in inputs[:3])
    (tables, lengths), (cache_blocks, groups, block_size, depth) = inputs[3:5], key.shape
    keys = tables.shape[1] * block_size
    if query.dtype not in _FORMATS or keys > _MOST_KEYS or not out.contiguous:
        return None
    fields = _fields((query, key, value, *inputs[3:]), scale) | {"keys": keys}
    floats = _thread_floats(query, value)
    attend = launch(
        "paged_attention",
        query.shape[0] * groups * fields["blocks"],
        math.prod(query.shape[:3]) * keys * (depth + value.shape[3]) // 4,
        thread_scratch=floats,
        cache_blocks=cache_blocks,
        block_size=block_size,
        wide_tables=tables.dtype is dtypes.int64,
        wide_lengths=lengths.dtype is dtypes.int64,
        causal=causal,
        window=window,
        pairs=_pairs(query),
        **fields,
    )

    def explain(
        query: Array, cache: Array, _: Array, tables: Array, lengths: Array, *__: Array
    ) -> None:
        paged_limits(query.shape, cache, tables, lengths, causal, window)

    attend_or_explain = checked(attend, explain)

    def run(*arrays: Array, out: Array, scratch: Array) -> None:
        attend_or_explain(*arrays[:5], arrays[-1], out, scratch)

    return Plan(run, 4 * floats * THREADS)


@tuned(prims.attention_backward)
def _attention_backward(*inputs: Layout, out: tuple[Layout, ...], scale: float) -> Plan | None:
    saved, forward = inputs[:4], inputs[4:]
    query, key, value = forward[:3]
    batch, groups, keys, _ = key.shape
    if query.dtype is dtypes.float64:
        return _by_samples(prims.attention_backward, inputs, out, scale)
    if keys > _MOST_KEYS:
        return None
    depth, width = _pitches(query, value)
    floats = (keys + _C.KEYS) * (depth + width) + _C.ROWS * (3 * depth + 2 * width + 2 * _C.KEYS)
    work = (batch * groups, 2 * _cost(query, key, value))
    pull = launch("attention_backward", *work, thread_scratch=floats, **_fields(forward, scale))

    def run(*arrays: Array, out: tuple[Array, ...], scratch: Array) -> None:
        pull(*arrays[:9], arrays[-1], *out, scratch)

    plan = Plan(run, 4 * floats * (THREADS if batch * groups > 1 else 1))
    return staged(plan, (*inputs, out[0]), (*map(plain, saved), *forward, plain(out[0])))
