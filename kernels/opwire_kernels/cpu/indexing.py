"""Plans the gathers and scatters of csrc/kernels/indexing.c."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.core import broadcast_shapes
from opwire.prims.indexing import ScatterMode
from opwire.prims.layout import Layout, Shape, axes_by_stride, dense, strided
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.native import KERNELS, THREADS, ceil_div, checked, launch, share
from opwire_kernels.cpu.nests import Nest, nest, nest_of_loops
from opwire_kernels.cpu.staging import conversion, plain, staged
from opwire_kernels.reference import indexing, memory
from opwire_kernels.table import Plan, plan_call, tuned

Launch = Callable[..., object]
# Called as `move(table, picked, indices, scratch, before_writing)`.
Move = Callable[[Array, Array, Sequence[Array], Array, Callable[[], object]], None]
# Tasks write runs of at least this many bytes, so that they seldom share a cache line.
_LEAST_PIECE = 256
# Shorter pieces of scattered runs defeat the prefetchers, so tasks take whole runs instead.
_LEAST_SCATTERED_PIECE = 4096


def _offsets(index: Layout, picked: Shape, extent: int, **fields: int) -> Launch | None:
    if (loops := nest(picked, (index, dense(dtypes.int64, picked)))) is None:
        return None
    chunk, tasks = share(loops.size, multiple=64)
    fields |= {"extent": extent, "chunk": chunk}
    return launch(f"offsets_{index.dtype.name}", tasks, loops.size, loops=loops.packed, **fields)


def _cut(loops: Nest, itemsize: int, *, writes_table: bool) -> tuple[int, int]:
    """Which loop is shared among tasks, and how many of its turns each takes.

    Repeated indices make a scatter's order matter, so its tasks take different cells.
    """
    _, tasks = share(loops.size, 2)
    choices = []
    for number, (extent, (_, by_cell, by_value)) in enumerate(loops.loops):
        if written := abs(by_cell if writes_table else by_value) * itemsize:
            # Inside another loop, more pieces would only shorten the runs.
            wanted = tasks if number == len(loops.loops) - 1 else min(tasks, THREADS)
            chunk = min(max(ceil_div(extent, wanted), ceil_div(_LEAST_PIECE, written)), extent)
            choices.append((min(round(extent / chunk, 1), THREADS), number, chunk))
    return max(choices)[1:] if choices else (0, loops.loops[0][0])


def _mover(kernel: str, loops: Nest, itemsize: int, stride: int = 1, last: int = -1) -> Launch:
    cut, chunk = _cut(loops, itemsize, writes_table=kernel.startswith("scatter"))
    padded = [*loops.loops, (1, (0, 0, 0))] if len(loops.loops) == 1 else loops.loops
    packed = nest_of_loops(padded, [dtypes.int8] * 3).packed
    (length, (by_offset, _, _)), tasks, owners = padded[0], ceil_div(padded[cut][0], chunk), 1
    has_runs = cut == 0 and not by_offset and length * itemsize >= _LEAST_PIECE // 2
    if has_runs and kernel.startswith("scatter_set") and chunk * itemsize < _LEAST_SCATTERED_PIECE:
        chunk, tasks = length, (owners := min(share(loops.size, 2)[1], THREADS))
    fields = {"stride": stride, "last": last, "cut": cut, "chunk": chunk, "owners": owners}
    return launch(kernel, tasks, loops.size, loops=packed, **fields)


def _plan_move(
    kernel: str, table: Layout, picked: Layout, indices: Sequence[Layout], axis: int
) -> tuple[Move, int] | None:
    """A move between the selected elements of `table` and `picked`, and the scratch it needs."""
    shape, end = broadcast_shapes(*(index.shape for index in indices)), axis + len(indices)
    finders = [
        _offsets(index, shape, table.shape[a], stride=table.strides[a], wraps=1, adds=a > axis)
        for a, index in enumerate(indices, axis)
    ]
    walks = (
        (*[0] * axis, *dense(dtypes.int64, shape).strides, *[0] * (table.ndim - end)),
        (*table.strides[:axis], *[0] * len(shape), *table.strides[end:]),
    )
    loops = nest(picked.shape, [*(strided(dtypes.int8, picked.shape, x) for x in walks), picked])
    if kernel not in KERNELS or loops is None or None in finders:
        return None
    mover = _mover(kernel, loops, table.dtype.itemsize)

    def move(
        table: Array,
        picked: Array,
        indices: Sequence[Array],
        offsets: Array,
        before_writing: Callable[[], object],
    ) -> None:
        for find, index in zip(filter(None, finders), indices, strict=True):
            if find(index, offsets):
                indexing.checked_key(table, tuple(indices), axis)
                raise IndexError("an index changed while it was being read")
        before_writing()
        mover(offsets, table, picked)

    return move, 8 * math.prod(shape)


def _plan_move_slots(
    kernel: str, table: Layout, picked: Layout, indices: Sequence[Layout], _axis: int
) -> tuple[Move, int] | None:
    (slots,), (blocks, size), rank = indices, table.shape[:2], picked.ndim
    walks = (1, *[0] * (rank - 1)), (0, *table.strides[2:])
    loops = nest(picked.shape, [*(strided(dtypes.int8, picked.shape, x) for x in walks), picked])
    # Only a run of elements can be absent.
    if kernel not in KERNELS or loops is None or picked.size == slots.size:
        return None
    mover, (chunk, tasks) = _mover(kernel, loops, table.dtype.itemsize), share(slots.size)
    steps = {"block_stride": table.strides[0], "slot_stride": table.strides[1]}
    sizes = {"count": slots.size, "capacity": blocks * size, "size": size, "chunk": chunk}
    find = checked(
        launch("slot_offsets", tasks, slots.size, step=slots.strides[0], **steps, **sizes),
        lambda slots, _: indexing.check_unless_negative(slots, blocks * size),
    )

    def move(
        table: Array,
        picked: Array,
        indices: Sequence[Array],
        offsets: Array,
        before_writing: Callable[[], object],
    ) -> None:
        find(*indices, offsets)
        before_writing()
        mover(offsets, table, picked)

    return move, 8 * slots.size


def _plan_gather(
    plan_move: Callable[..., tuple[Move, int] | None],
    x: Layout,
    *indices: Layout,
    out: Layout,
    axis: int,
) -> Plan | None:
    if (planned := plan_move(f"gather_{x.dtype.itemsize}", x, out, indices, axis)) is None:
        return None
    move, size = planned
    return Plan(
        lambda x, *indices, out, scratch: move(x, out, indices, scratch, lambda: None), size
    )


tuned(prims.gather)(partial(_plan_gather, _plan_move))
tuned(prims.gather_slots)(partial(_plan_gather, _plan_move_slots, axis=0))


def _mover_along(
    kernel: str, table: Layout, picked: Layout, ids: Layout, axis: int
) -> Launch | None:
    across = (*table.strides[:axis], 0, *table.strides[axis + 1 :])
    loops = nest(picked.shape, [ids, strided(dtypes.int8, picked.shape, across), picked])
    if kernel not in KERNELS or loops is None:
        return None
    return _mover(kernel, loops, table.dtype.itemsize, table.strides[axis], table.shape[axis] - 1)


@tuned(prims.gather_along)
def _gather_along(x: Layout, ids: Layout, *, out: Layout, axis: int) -> Plan | None:
    if (mover := _mover_along(f"gather_{x.dtype.itemsize}", x, out, ids, axis)) is None:
        return None
    move = checked(mover, lambda ids, *_: memory.check_ids(ids, x.shape[axis]))
    return Plan(lambda x, ids, *, out: move(ids, x, out))


def _plan_move_along(
    kernel: str, table: Layout, picked: Layout, indices: Sequence[Layout], axis: int
) -> tuple[Move, int] | None:
    (ids,), count = indices, table.shape[axis]
    mover = _mover_along(kernel, table, picked, ids, axis)
    loops = nest(ids.shape, [ids], (a for a in axes_by_stride(ids) if ids.strides[a]))
    if mover is None or loops is None:
        return None
    chunk, tasks = share(loops.size, multiple=64)
    finder = launch("check_ids", tasks, loops.size, last=count - 1, chunk=chunk, loops=loops.packed)
    check, place = (
        checked(x, lambda ids, *_: memory.check_ids(ids, count)) for x in (finder, mover)
    )

    def move(
        table: Array,
        picked: Array,
        indices: Sequence[Array],
        _scratch: Array | None,
        before_writing: Callable[[], object],
    ) -> None:
        check(*indices)
        before_writing()
        place(*indices, table, picked)

    return move, 0


def _plan_scatter(
    plan_move: Callable[..., tuple[Move, int] | None],
    x: Layout,
    updates: Layout,
    *indices: Layout,
    out: Layout,
    axis: int,
    mode: ScatterMode,
) -> Plan | None:
    values, target = updates, out
    if mode != "set":
        values, target = (plain(layout, keeps_strides=True) for layout in (updates, out))
    kernel = f"scatter_{mode}_{x.dtype.itemsize if mode == 'set' else target.dtype.name}"
    if (planned := plan_move(kernel, target, values, indices, axis)) is None:
        return None
    move, size = planned
    copy = plan_call(prims.copy, [x], (out,), {}).run if target is out else conversion(x, target)

    def run(x: Array, updates: Array, *indices: Array, out: Array, scratch: Any = None) -> None:
        # In place, `out` is `x` and nothing is copied.
        move(out, updates, indices, scratch, lambda: copy(x, out=out))

    return staged(Plan(run, size), [x, updates, *indices, out], [x, values, *indices, target])


tuned(prims.scatter)(partial(_plan_scatter, _plan_move))
tuned(prims.scatter_along)(partial(_plan_scatter, _plan_move_along))
tuned(prims.scatter_slots)(partial(_plan_scatter, _plan_move_slots, axis=0, mode="set"))


@tuned(prims.checked_ids)
def _checked_ids(ids: Layout, *, out: Layout, count: int) -> Plan | None:
    if not (out.contiguous and 0 < count < 2**63):
        return None
    if (find := _offsets(ids, ids.shape, count, stride=1, wraps=0, adds=0)) is None:
        return None
    return Plan(checked(find, partial(memory.checked_ids, count=count)))


@tuned(prims.flat_nonzero)
def _flat_nonzero(mask: Layout, *, out: Layout, count: int) -> Plan | None:
    chunk, tasks = share(mask.size, multiple=64)
    tally, place = (
        launch(kernel, tasks, mask.size, size=mask.size, count=count, chunk=chunk)
        for kernel in ("count_true", "place_true")
    )

    def run(mask: Array, *, out: Array, scratch: Array) -> None:
        tally(mask, out, scratch)
        place(mask, out, scratch)

    return staged(Plan(run, 8 * tasks), (mask, out), (plain(mask), out)) if tasks > 1 else None
