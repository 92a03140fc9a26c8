from collections.abc import Sequence

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.tensor import Tensor
from opwire.prims.sorting import Side
from opwire.transforms.batching import Batch, batch_rule
from opwire.transforms.forward import jvp_rule
from opwire.transforms.rules.families import Tangents, merged, or_zero, split


@batch_rule(prims.searchsorted)
def _searchsorted_batch(batch: Batch, x1: Tensor, x2: Tensor, *, side: Side) -> Tensor:
    if batch.has_axis[0]:
        return bind(prims.searchsorted, *batch.everywhere(x1, x2), side=side)
    # Rows that the whole batch shares are searched once, for all of its values.
    last = x2.ndim - 2
    places = bind(prims.searchsorted, x1, merged(x2, last), side=side)
    return split(places, batch.size, x2.shape[-1], last)


@jvp_rule(prims.top_k)
def _top_k_jvp(
    tangents: Tangents, x: Tensor, *, out: Sequence[Tensor], axis: int, **_: object
) -> Tangents:
    return [xp.take_along_axis(or_zero(tangents[0], x), out[1], axis), None]


@jvp_rule(prims.sort)
def _sort_jvp(tangents: Tangents, x: Tensor, *, out: Tensor, axis: int, descending: bool) -> Tensor:
    order = xp.argsort(x, axis, descending=descending)
    return xp.take_along_axis(or_zero(tangents[0], x), order, axis)
