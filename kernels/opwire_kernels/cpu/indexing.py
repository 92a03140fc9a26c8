"""Plans the gathers and scatters of csrc/kernels/indexing.c."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.core import broadcast_shapes
from opwire.prims.indexing import ScatterMode
from opwire.prims.layout import Layout, Shape, dense, strided
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.native import GRAIN, KERNELS, checked, launch, share
from opwire_kernels.cpu.nests import Nest, nest, nest_of_loops
from opwire_kernels.cpu.staging import plain, staged
from opwire_kernels.reference import indexing, memory
from opwire_kernels.table import Plan, plan_call, tuned

Launch = Callable[..., object]
# Called as `move(table, picked, indices, scratch, before_writing)`.
Move = Callable[[Array, Array, Sequence[Array], Array, Callable[[], object]], None]


def _offsets(index: Layout, picked: Shape, extent: int, **fields: int) -> Launch | None:
    if (loops := nest(picked, (index, dense(dtypes.int64, picked)))) is None:
        return None
    chunk, tasks = share(loops.size, multiple=64)
    fields |= {"extent": extent, "chunk": chunk}
    return launch(f"offsets_{index.dtype.name}", tasks, loops.size, loops=loops.packed, **fields)


def _mover(kernel: str, loops: Nest, itemsize: int) -> Launch:
    if not kernel.startswith("gather"):  # repeated indices make a scatter's order matter
        return launch(kernel, 1, loops.size, chunk=loops.size, loops=loops.packed)
    (run, steps), *outer = loops.loops
    if steps == (0, 1, 1) and outer and run <= GRAIN:
        runs = nest_of_loops(outer, [dtypes.int8] * 3)
        chunk, tasks = share(runs.size, 2 * run)
        fields = {"chunk": chunk, "itemsize": itemsize, "bytes": run * itemsize}
        return launch("gather_runs", tasks, loops.size, loops=runs.packed, **fields)
    chunk, tasks = share(loops.size, 2, 64)
    return launch(kernel, tasks, loops.size, chunk=chunk, loops=loops.packed)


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


@tuned(prims.gather)
def plan_gather(x: Layout, *indices: Layout, out: Layout, axis: int) -> Plan | None:
    if (planned := _plan_move(f"gather_{x.dtype.itemsize}", x, out, indices, axis)) is None:
        return None
    move, size = planned
    return Plan(
        lambda x, *indices, out, scratch: move(x, out, indices, scratch, lambda: None), size
    )


@tuned(prims.scatter)
def plan_scatter(
    x: Layout, updates: Layout, *indices: Layout, out: Layout, axis: int, mode: ScatterMode
) -> Plan | None:
    actual = source, values, target = x, updates, out
    if mode != "set":
        source, values, target = (plain(layout, keeps_strides=True) for layout in actual)
    kernel = f"scatter_{mode}_{x.dtype.itemsize if mode == 'set' else target.dtype.name}"
    if (planned := _plan_move(kernel, target, values, indices, axis)) is None:
        return None
    move, size = planned
    copy = plan_call(prims.copy, [source], (target,), {}).run

    def run(x: Array, updates: Array, *indices: Array, out: Array, scratch: Array) -> None:
        # In place, `out` is `x` and nothing is copied.
        move(out, updates, indices, scratch, lambda: copy(x, out=out))

    return staged(Plan(run, size), [x, updates, *indices, out], [source, values, *indices, target])


@tuned(prims.checked_ids)
def plan_checked_ids(ids: Layout, *, out: Layout, count: int) -> Plan | None:
    if not (out.contiguous and 0 < count < 2**63):
        return None
    if (find := _offsets(ids, ids.shape, count, stride=1, wraps=0, adds=0)) is None:
        return None
    return Plan(checked(find, partial(memory.checked_ids, count=count)))


@tuned(prims.flat_nonzero)
def plan_flat_nonzero(mask: Layout, *, out: Layout, count: int) -> Plan | None:
    chunk, tasks = share(mask.size, multiple=64)
    tally, place = (
        launch(kernel, tasks, mask.size, size=mask.size, count=count, chunk=chunk)
        for kernel in ("count_true", "place_true")
    )

    def run(mask: Array, *, out: Array, scratch: Array) -> None:
        tally(mask, out, scratch)
        place(mask, out, scratch)

    return staged(Plan(run, 8 * tasks), (mask, out), (plain(mask), out)) if tasks > 1 else None
