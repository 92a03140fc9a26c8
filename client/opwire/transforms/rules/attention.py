"""Attention. Its tangent is composed from the whole matrix of weights, so higher orders follow."""

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind_all
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.nn.attending import attention_weights, by_shared_heads, within_limits
from opwire.prims.dtypes import accumulator
from opwire.transforms.batching import Batch, batch_rule
from opwire.transforms.forward import jvp_rule
from opwire.transforms.rules.families import Tangents, masked, total

# The rank that each input broadcasts to.
_RANKS = (4, 4, 4, 2, 2, 4)


@jvp_rule(prims.attention)
def _attention_jvp(
    tangents: Tangents, *inputs: Tensor, out: list[Tensor], scale: float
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


@batch_rule(prims.attention)
def _attention_batch(batch: Batch, *inputs: Tensor, scale: float) -> list[Tensor]:
    operands = batch.everywhere(*inputs)
    size, samples = operands[0].shape[:2]
    merged = []
    for x, rank in zip(operands, _RANKS, strict=False):
        whole = xp.expand_dims(x, range(1, 2 + rank - x.ndim))
        rest = whole.shape[2:]
        merged.append(xp.broadcast_to(whole, (size, samples, *rest)).reshape(size * samples, *rest))
    results = bind_all(prims.attention, merged, {"scale": scale})
    return [x.reshape(size, samples, *x.shape[1:]) for x in results]
