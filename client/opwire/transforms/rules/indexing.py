import math
from collections.abc import Sequence

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, scalar, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import broadcast_shapes
from opwire.prims.indexing import ScatterMode
from opwire.prims.layout import Shape, Spec, memory_order
from opwire.transforms.batching import Batch, batch_rule
from opwire.transforms.forward import jvp_rule
from opwire.transforms.reverse import transpose_rule
from opwire.transforms.rules.composite import composite
from opwire.transforms.rules.families import (
    Tangents,
    aligned,
    bilinear,
    linear_in,
    masked,
    no_batching,
    or_zero,
    total,
    zero,
)

linear_in(0, prims.gather)
bilinear(prims.embedding_bag)
no_batching(prims.flat_nonzero, "each element of the batch would have its own count")


def _picked_shape(indices: Sequence[Tensor]) -> Shape:
    return broadcast_shapes(*(index.shape for index in indices))


@transpose_rule(prims.gather)
def _gather_transpose(cotangent: Tensor, x: Spec, *indices: Tensor, axis: int) -> Tangents:
    added = bind(prims.scatter, zero(x), cotangent, *indices, axis=axis, mode="add")
    return [added, *[None] * len(indices)]


@jvp_rule(prims.scatter)
def _scatter_jvp(
    tangents: Tangents,
    x: Tensor,
    updates: Tensor,
    *indices: Tensor,
    out: Tensor,
    axis: int,
    mode: ScatterMode,
) -> Tensor | None:
    if mode == "mul":
        return _scatter_mul_jvp(tangents, x, updates, indices, axis)

    def scatter(base: Tensor | None, values: Tensor | None, mode: ScatterMode) -> Tensor:
        operands = or_zero(base, x), or_zero(values, updates), *indices
        return bind(prims.scatter, *operands, axis=axis, mode=mode)

    dx, dupdates = tangents[:2]
    if mode in ("set", "add"):
        return scatter(dx, dupdates, mode)
    # Whatever ties for the extreme shares equally.
    stays, wins = x == out, updates == bind(prims.gather, out, *indices, axis=axis)
    ties = scatter(cast(stays, x.dtype), cast(wins, x.dtype), "add")
    return scatter(masked(stays, dx), masked(wins, dupdates), "add") / ties


def _scatter_mul_jvp(
    tangents: Tangents, x: Tensor, updates: Tensor, indices: Sequence[Tensor], axis: int
) -> Tensor | None:
    """Scan the updates of each element with the product rule, which zeros cannot upset."""
    dx, dupdates = tangents[:2]
    if dupdates is None or not updates.size:
        if dx is None:
            return None
        return bind(prims.scatter, dx, updates, *indices, axis=axis, mode="mul")
    targets = scalar(0, dtypes.int64, x.device)
    for index, extent in zip(indices, x.shape[axis:], strict=False):
        targets = targets * extent + cast(index, dtypes.int64) % extent
    order = xp.argsort(targets.reshape(-1))
    targets = xp.take(targets, order)
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + len(indices) :])
    factor, slope = (xp.take(u.reshape(before, -1, after), order, 1) for u in (updates, dupdates))
    for step in (2**power for power in range((len(order) - 1).bit_length())):
        same = (targets[step:] == targets[:-step])[:, None]
        earlier = xp.where(same, factor[:, :-step], 1)
        earlier_slope = xp.where(same, slope[:, :-step], 0)
        later, later_slope = factor[:, step:], slope[:, step:]
        factor = xp.concat([factor[:, :step], earlier * later], 1)
        slope = xp.concat([slope[:, :step], earlier_slope * later + earlier * later_slope], 1)

    def at_targets(fill: int, scanned: Tensor) -> Tensor:
        """The last of each run, which covers all of it."""
        base = xp.broadcast_to(scalar(fill, x.dtype), (before, x.size // (before * after), after))
        return bind(prims.scatter, base, scanned, targets, axis=1, mode="set").reshape(x.shape)

    return total(x * at_targets(0, slope), None if dx is None else dx * at_targets(1, factor))


@transpose_rule(prims.scatter)
def _scatter_transpose(
    cotangent: Tensor,
    x: Spec | Tensor,
    updates: Spec | Tensor,
    *indices: Tensor,
    axis: int,
    mode: ScatterMode,
) -> Tangents:
    for_x = for_updates = None
    if isinstance(x, Spec):
        factors = updates if mode == "mul" and isinstance(updates, Tensor) else zero(updates)
        for_x = (
            cotangent
            if mode == "add"
            else bind(prims.scatter, cotangent, factors, *indices, axis=axis, mode=mode)
        )
    if isinstance(updates, Spec):
        for_updates = bind(prims.gather, cotangent, *indices, axis=axis)
        if mode == "set":
            for_updates = masked(_survivors(x.shape[axis:], indices), for_updates)
    return [for_x, for_updates, *[None] * len(indices)]


def _survivors(shape: Shape, indices: Sequence[Tensor]) -> Tensor:
    """Which updates no later one overwrites, where the indices address the front of `shape`."""
    picked = _picked_shape(indices)
    numbers = xp.arange(math.prod(picked), device=indices[0].device).reshape(picked)
    places = zero(Spec(numbers.dtype, shape[: len(indices)]))
    last = bind(prims.scatter, places, numbers, *indices, axis=0, mode="set")
    survives = bind(prims.gather, last, *indices, axis=0) == numbers
    return survives.reshape(picked + (1,) * (len(shape) - len(indices)))


def _batch_indices(indices: Sequence[Tensor], has_axis: Sequence[bool]) -> list[Tensor]:
    """An index that counts through the batch, then the indices, aligned to broadcast with it."""
    first = indices[has_axis.index(True)]
    counter = xp.arange(len(first), device=first.device)
    return aligned([counter, *indices], [True, *has_axis])


@batch_rule(prims.gather)
def _gather_batch(batch: Batch, x: Tensor, *indices: Tensor, axis: int) -> Tensor:
    if not any(batch.has_axis[1:]):
        return bind(prims.gather, x, *indices, axis=axis + 1)
    if batch.has_axis[0]:
        x, lined_up = xp.moveaxis(x, 0, axis), _batch_indices(indices, batch.has_axis[1:])
    else:
        lined_up = aligned(indices, batch.has_axis[1:])
    return xp.moveaxis(bind(prims.gather, x, *lined_up, axis=axis), axis, 0)


@batch_rule(prims.scatter)
def _scatter_batch(batch: Batch, *inputs: Tensor, axis: int, mode: ScatterMode) -> Tensor:
    operands, indices = batch.everywhere(*inputs)[:2], inputs[2:]
    if not any(batch.has_axis[2:]):
        return bind(prims.scatter, *operands, *indices, axis=axis + 1, mode=mode)
    operands = [xp.moveaxis(x, 0, axis) for x in operands]
    lined_up = _batch_indices(indices, batch.has_axis[2:])
    return xp.moveaxis(bind(prims.scatter, *operands, *lined_up, axis=axis, mode=mode), axis, 0)


@composite(prims.gather_along)
def _gather_along(x: Tensor, ids: Tensor, *, axis: int) -> Tensor:
    return xp.take_along_axis(x, bind(prims.checked_ids, ids, count=x.shape[axis]), axis)


@composite(prims.scatter_along)
def _scatter_along(
    x: Tensor, updates: Tensor, ids: Tensor, *, axis: int, mode: ScatterMode
) -> Tensor:
    ids = bind(prims.checked_ids, ids, count=x.shape[axis])
    return xp.scatter_along_axis(x, ids, updates, axis, mode=mode)


def _first_if_negative(ids: Tensor, count: int) -> Tensor:
    return bind(prims.checked_ids, xp.maximum(ids, 0), count=count)


def _blocks_and_offsets(cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    blocks, size = cache.shape[:2]
    return divmod(_first_if_negative(slots, blocks * size), max(size, 1))


def _unless_negative(slots: Tensor, rows: Tensor, otherwise: Tensor) -> Tensor:
    is_real = (slots >= 0).reshape(*slots.shape, *[1] * (rows.ndim - slots.ndim))
    dtype = dtypes.float32 if rows.dtype in dtypes.FLOAT8 else rows.dtype
    return cast(xp.where(is_real, cast(rows, dtype), cast(otherwise, dtype)), rows.dtype)


@composite(prims.gather_slots)
def _gather_slots(cache: Tensor, slots: Tensor) -> Tensor:
    rows = bind(prims.gather, cache, *_blocks_and_offsets(cache, slots), axis=0)
    return _unless_negative(slots, rows, scalar(0, dtypes.float32))


@composite(prims.scatter_slots)
def _scatter_slots(cache: Tensor, rows: Tensor, slots: Tensor) -> Tensor:
    if not slots.size:
        return cache
    # A skipped row repeats the last write that is real, so that no shape depends on the values.
    own = xp.arange(slots.size, device=slots.device)
    sources = xp.where(slots >= 0, own, xp.max(xp.where(slots >= 0, own, 0)))
    slots = xp.take(slots, sources)
    rows = _unless_negative(slots, xp.take(rows, sources, 0), cache[0, 0])
    places, order = _blocks_and_offsets(cache, slots), memory_order(cache.layout)
    return bind(prims.scatter, cache, rows, *places, axis=0, mode="set", order=order)


def _bagged_rows(table: Tensor, ids: Tensor) -> Tensor:
    return wide(xp.take(table, _first_if_negative(ids, len(table)), 0))


@composite(prims.embedding_bag)
def _embedding_bag(table: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    return xp.sum(xp.where(ids[..., None] < 0, 0, _bagged_rows(table, ids) * weights[..., None]), 1)


@transpose_rule(prims.embedding_bag)
def _embedding_bag_transpose(
    cotangent: Tensor, table: Spec | Tensor, weights: Spec | Tensor, ids: Tensor
) -> Tangents:
    if isinstance(table, Tensor):
        products = xp.sum(_bagged_rows(table, ids) * cotangent[:, None], -1)
        return [None, masked(ids >= 0, products), None]
    assert isinstance(weights, Tensor)
    shares = xp.where(ids[..., None] < 0, 0, cotangent[:, None] * weights[..., None])
    operands = zero(table), cast(shares, table.dtype), xp.maximum(ids, 0)
    return [bind(prims.scatter, *operands, axis=0, mode="add"), None, None]
