"""Attention. A gradient is one primitive. Tangents are composed from the whole matrix of weights,
so higher orders follow."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind, bind_all
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.array_api.tracing import innermost, tensor_of
from opwire.nn.attending import attend, attention_weights, by_shared_heads, within_limits
from opwire.prims.core import Primitive
from opwire.prims.dtypes import accumulator, int64
from opwire.prims.layout import Shape, Spec
from opwire.transforms.batching import Batch, batch_rule
from opwire.transforms.forward import jvp, jvp_rule
from opwire.transforms.reverse import transpose_rule, vjp
from opwire.transforms.rules.composite import composite
from opwire.transforms.rules.families import Tangents, masked, merged, or_zero, split, total
from opwire.transforms.tape import Tape

# The rank that each input broadcasts to.
_RANKS = (4, 4, 4, 2, 2, 4)


@jvp_rule(prims.attention)
def _attention_jvp(
    tangents: Tangents, *inputs: Tensor, out: list[Tensor], scale: float
) -> Tangents | None:
    moving = [dx for dx in tangents[:3] if dx is not None]
    mask_moves = any(dx is not None for dx in tangents[5:])
    if mask_moves or not inputs[1].shape[2] or not isinstance(tape := innermost(moving), Tape):
        return _composite_jvp(tangents, inputs, out, scale)
    moved = [tape.tracer_of(or_zero(dx, x)) for dx, x in zip(tangents[:3], inputs, strict=False)]
    saved = [*moved, *out, *inputs]
    found = tape.record(
        "attention", _attention_vjp, saved, {"scale": scale}, [x.layout.spec for x in out]
    )
    return [tensor_of(x, moving[0].buffer.context) for x in found]


def _attention_vjp(cotangents: Tangents, *saved: Any, scale: float) -> Tangents:
    t, out, inputs = cotangents[0], saved[3:6], saved[6:]
    if t is None or cotangents[1] is not None or cotangents[2] is not None:
        found = _composite_vjp(list(map(or_zero, cotangents, out)), inputs, out, scale)
    else:
        wide = [cast(x, out[1].dtype) for x in (t, *inputs[:3])]
        operands = [*wide[1:], *inputs[3:]]
        if t.dtype is not out[1].dtype:  # the result has been rounded too far
            out = tuple(bind_all(prims.attention, operands, {"scale": scale}))
        found = bind_all(prims.attention_backward, [wide[0], *out, *operands], {"scale": scale})
    return [*(cast(x, inputs[0].dtype) for x in found), *[None] * (len(saved) - 3)]


def _composite_vjp(
    cotangents: Sequence[Tensor], inputs: Sequence[Tensor], out: Sequence[Tensor], scale: float
) -> Sequence[Tensor]:
    """The transpose of `_composite_jvp`, for as many results as there are cotangents."""

    def moved(*tangents: Tensor) -> list[Tensor]:
        found = _composite_jvp(list(tangents), inputs, out, scale) or [None] * len(out)
        return list(map(or_zero, found, cotangents))

    gradients: Sequence[Tensor] = vjp(moved, *(xp.zeros_like(x) for x in inputs[:3]))[1](cotangents)
    return gradients


@jvp_rule(prims.attention_backward)
def _backward_jvp(tangents: Tangents, *inputs: Tensor, out: list[Tensor], scale: float) -> Any:
    # The saved results follow from the other operands, so they are worked out again from those.
    places = [n for n, dx in enumerate(tangents) if dx is not None and n not in (1, 2, 3)]

    def gradients(*values: Tensor) -> list[Tensor]:
        t, _, _, _, *forward = (
            dict(enumerate(inputs)) | dict(zip(places, values, strict=True))
        ).values()
        results = bind_all(prims.attention, forward, {"scale": scale})
        return list(_composite_vjp([t], forward, results, scale))

    if not places:
        return None
    return jvp(gradients, [inputs[n] for n in places], [tangents[n] for n in places])[1]


@transpose_rule(prims.attention_backward)
def _backward_transpose(cotangents: Tangents, t: Spec, *saved: Tensor, scale: float) -> Tangents:
    moved = _composite_jvp(cotangents, saved[3:], saved[:3], scale)
    return [moved[0] if moved else None, *[None] * len(saved)]


def _composite_jvp(
    tangents: Tangents, inputs: Sequence[Tensor], out: Sequence[Tensor], scale: float
) -> Tangents | None:
    dtype, wide = out[0].dtype, accumulator(out[0].dtype)
    query, key, value = (cast(x, wide) for x in inputs[:3])
    dquery, dkey, dvalue = (None if dx is None else cast(dx, wide) for dx in tangents[:3])
    if not key.shape[2]:
        return None
    seen = within_limits(query, key, *inputs[3:5])
    weights = attention_weights(query, key, seen, list(inputs[5:]), out[2], scale)
    dscores = total(
        None if dquery is None else by_shared_heads(dquery * scale, key.mT),
        None if dkey is None else by_shared_heads(query * scale, dkey.mT),
        *tangents[5:],
    )
    dresult = None if dvalue is None else by_shared_heads(weights, dvalue)
    dlargest = dtotal = None
    if dscores is not None:
        dscores = xp.broadcast_to(dscores, weights.shape)
        weighted = weights * dscores
        mean = xp.sum(weighted, -1)
        result = out[0] if dtype is wide else by_shared_heads(weights, value)
        dresult = total(dresult, by_shared_heads(weighted, value) - mean[..., None] * result)
        at_largest = xp.take_along_axis(dscores, xp.argmax(weights, -1, keepdims=True))[..., 0]
        dlargest, dtotal = masked(out[2] != 0, at_largest), out[2] * (mean - at_largest)
    return [None if dresult is None else cast(dresult, dtype), dlargest, dtotal]


def _batched(
    primitive: Primitive, ranks: Shape, batch: Batch, *inputs: Tensor, scale: float
) -> list[Tensor]:
    operands = batch.everywhere(*inputs)
    size, samples = operands[0].shape[:2]
    joined = []
    for x, rank in zip(operands, ranks, strict=False):
        whole = xp.expand_dims(x, range(1, 2 + rank - x.ndim))
        joined.append(merged(xp.broadcast_to(whole, (size, samples, *whole.shape[2:]))))
    return [split(x, size, samples) for x in bind_all(primitive, joined, {"scale": scale})]


for _primitive, _ranks in (
    (prims.attention, _RANKS),
    (prims.attention_backward, (4, 4, 3, 3, *_RANKS)),
):
    batch_rule(_primitive)(partial(_batched, _primitive, _ranks))


@composite(prims.paged_attention)
def _paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    tables: Tensor,
    lengths: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float,
    causal: bool,
    window: int,
) -> Tensor:
    (batch, queries), (blocks, block_size) = query.shape[:2], key_cache.shape[:2]
    room = tables.shape[1] * block_size
    lengths = bind(prims.checked_ids, cast(lengths, int64), count=room + 1)
    end = xp.broadcast_to(lengths, (batch, queries))
    if causal:
        end = end - xp.arange(queries - 1, -1, -1, device=query.device)
    first = end - window if window else xp.zeros_like(end)
    starts = xp.arange(0, room, block_size, device=query.device)
    is_seen = (starts < end[..., None]) & (starts + block_size > first[..., None])
    tables = bind(prims.checked_ids, xp.where(xp.any(is_seen, 1), tables, 0), count=blocks)
    key, value = (
        xp.moveaxis(cache[tables].reshape(batch, room, *cache.shape[2:]), 1, 2)
        for cache in (key_cache, value_cache)
    )
    # A slot that no query sees may hold anything, and 0 · NaN is NaN.
    is_used = xp.any(within_limits(query, key, first, end), 2)[..., None]
    key, value = xp.where(is_used, key, 0), xp.where(is_used, value, 0)
    query = xp.moveaxis(query, 1, 2)
    result, *_ = attend(query, key, value, scale=scale, first=first, end=end, mask=mask)
    return xp.moveaxis(result, 1, 2)


@composite(prims.rotary_embedding)
def _rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
    half, axis = x.shape[-1] // 2, -1 if interleaved else -2
    a, b = xp.unstack(
        x.reshape(*x.shape[:-1], *((half, 2) if interleaved else (2, half))), axis=axis
    )
    return x * cos + xp.stack([-b, a], axis=axis).reshape(x.shape) * sin
