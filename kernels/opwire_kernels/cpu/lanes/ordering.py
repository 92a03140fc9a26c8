"""Plans csrc/kernels/lanes/selection.c and radix.c."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, axes_by_stride, dense
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.lanes import abreast
from opwire_kernels.cpu.native import GRAIN, LANES, THREADS, ceil_div, launch, share
from opwire_kernels.cpu.nests import Nest, in_precision, lanes_of
from opwire_kernels.cpu.staging import aligned, staged
from opwire_kernels.table import Plan, tuned

# A network sorts no more rows than this, which then fit the second-level cache.
_MOST_KEPT = 2048
# A radix sort's cost for each byte of an element, and for each lane, in a network's comparisons.
_RADIX_BYTE, _RADIX_LANE = 1, 1000
# A kernel numbers the elements of a lane in 32 bits.
_LONGEST_LANE = 2**30


class _Order(NamedTuple):
    """Which elements come first, and what is wanted of them."""

    wanted: int
    descending: bool
    nan_is_least: bool = False
    gives_values: bool = True
    gives_places: bool = True


class _Stage(NamedTuple):
    # Called with the input, its numbers, the values, the places and scratch.
    run: Callable[..., object]
    scratch: int


def _kept(length: int, count: int) -> int:
    """How many rows a network holds in order."""
    power = max(1 << (count - 1).bit_length(), 4)
    return power if 2 * power < length else length


def _suits_network(dtype: DType, lanes: int, length: int, count: int) -> bool:
    kept, width = _kept(length, count), lanes_of(abreast.precision_of(dtype))
    comparisons = ceil_div(lanes, width) * length * kept.bit_length() ** 2 // 4
    by_digits = lanes * (length * dtype.itemsize * _RADIX_BYTE + _RADIX_LANE)
    return kept <= _MOST_KEPT and (16 * kept < length or comparisons < by_digits)


def _stage(dtype: DType, order: _Order, lanes: Nest, length: int, **fields: int) -> _Stage:
    precision, count = abreast.precision_of(dtype), min(order.wanted, length)
    kept = _kept(length, count)
    if _suits_network(dtype, lanes.size, length, count):
        kernel = "order_abreast" if count > 1 else "first_abreast"
        chunk, tasks = abreast.share_groups(lanes, length * count.bit_length(), dtype)
        room = min(2 * kept, length) * 2 * 4 * LANES
    else:
        kernel, (chunk, tasks) = "order_by_digits", share(lanes.size, 8 * length)
        room = aligned(4 * length * precision.itemsize)
    by_task = tasks <= THREADS
    sign = -(1 << 8 * dtype.itemsize - 1) if dtype.kind == "u" else 0
    fields = {"x_start": 0, "out_start": 0, "number_start": 0, "renumbers": 0} | fields
    run = launch(
        in_precision(kernel, precision),
        tasks,
        lanes.size * length,
        chunk=chunk,
        room=room,
        by_task=by_task,
        length=length,
        count=count,
        kept=kept,
        type=abreast.element_type(dtype),
        floating=dtype in dtypes.FLOATING,
        flip=~sign if order.descending else sign,
        nan_is_least=order.nan_is_least,
        gives_values=order.gives_values,
        gives_places=order.gives_places,
        lanes=lanes.packed,
        **fields,
    )
    return _Stage(run, room * min(tasks, THREADS))


def _segments(x: Layout, axis: int, lanes: Nest, count: int) -> int:
    """Into how many parts each lane is cut, if lanes are too few for the vectors and threads."""
    length, width = x.shape[axis], lanes_of(abreast.precision_of(x.dtype))
    threads = THREADS if x.size >= 8 * GRAIN else 1
    enough = width * threads * (abreast.ABREAST.PANEL if abreast.are_adjacent(lanes) else 2)
    if (kept := _kept(length, count)) > _MOST_KEPT:
        return 1
    wanted = width * threads if lanes.size < width else threads if lanes.size < enough else 1
    return max(min(wanted, length // (16 * kept)), ceil_div(length, _LONGEST_LANE))


def _plan_in_segments(x: Layout, out: Layout, axis: int, order: _Order, parts: int) -> Plan | None:
    """Finds the first of each segment, and then the first of those. Ties stay in their order."""
    (each, rest), step, count = divmod(x.shape[axis], parts), x.strides[axis], order.wanted
    found = parts * count + min(rest, count)
    shape = (*x.shape[:axis], found, *x.shape[axis + 1 :])
    between = dense(x.dtype, shape, tuple(axes_by_stride(x)))
    pitch, zeros = between.strides[axis], (0,) * x.ndim
    lanes = abreast.lanes_along(x, axis, between.strides, zeros)
    last_lanes = abreast.lanes_along(between, axis, out.strides, zeros)
    if lanes is None or last_lanes is None or found > _LONGEST_LANE:
        return None
    both = order._replace(gives_values=True, gives_places=True)
    early = partial(_stage, x.dtype, both, x_step=step, out_step=pitch)
    segments = abreast.walking([*lanes.loops, (parts, (each * step, count * pitch, each))], 3)
    stages, done = [early(segments, each)], parts * each
    if rest:
        starts = {"x_start": done * step, "out_start": parts * count * pitch, "number_start": done}
        stages.append(early(lanes, rest, **starts))
    steps = {"x_step": pitch, "out_step": out.strides[axis]}
    last = _stage(x.dtype, order, last_lanes, found, renumbers=1, **steps)
    values_at = aligned(8 * between.size)
    room_at = values_at + aligned(between.nbytes)

    def run(x: Array, *, out: Array | tuple[Array, ...], scratch: Array) -> None:
        values, room = scratch[values_at:], scratch[room_at:]
        for stage in stages:
            stage.run(x, x, values, scratch, room)
        last.run(values, scratch, *_values_and_places(out), room)

    return Plan(run, room_at + max(stage.scratch for stage in (*stages, last)))


def _values_and_places(out: Array | tuple[Array, ...]) -> tuple[Array, ...]:
    return out if isinstance(out, tuple) else (out, out)


def _plan_order(x: Layout, out: Layout, axis: int, order: _Order) -> Plan | None:
    """`out` is the first output. A second has the same strides."""
    if x.dtype.itemsize < 4 and x.dtype not in dtypes.HALF:
        wide = dense(dtypes.int32, x.shape, tuple(axes_by_stride(x)))
        result = dense(dtypes.int32, out.shape) if order.gives_values else out
        plan = _plan_order(wide, result, axis, order) if out.contiguous else None
        return plan and staged(plan, (x, out), (wide, result))
    if (lanes := abreast.lanes_along(x, axis, out.strides, (0,) * x.ndim)) is None:
        return None
    if (parts := _segments(x, axis, lanes, order.wanted)) > 1:
        return _plan_in_segments(x, out, axis, order, parts)
    if x.shape[axis] > _LONGEST_LANE:
        return None
    steps = {"x_step": x.strides[axis], "out_step": out.strides[axis]}
    stage = _stage(x.dtype, order, lanes, x.shape[axis], **steps)
    return Plan(
        lambda x, *, out, scratch: stage.run(x, x, *_values_and_places(out), scratch), stage.scratch
    )


@tuned(prims.top_k)
def _top_k(
    x: Layout, *, out: tuple[Layout, Layout], axis: int, descending: bool, count: int
) -> Plan | None:
    values, places = out
    if values.strides != places.strides:
        return None
    return _plan_order(x, values, axis, _Order(count, descending))


@tuned(prims.argsort)
def _argsort(x: Layout, *, out: Layout, axis: int, descending: bool, count: int) -> Plan | None:
    return _plan_order(x, out, axis, _Order(count, descending, gives_values=False))


@tuned(prims.sort)
def _sort(x: Layout, *, out: Layout, axis: int, descending: bool) -> Plan | None:
    length = x.shape[axis]
    # With no places to carry, NumPy is quicker on long lanes of wide elements.
    if length > 64 and x.dtype.itemsize > 2:
        return None
    return _plan_order(x, out, axis, _Order(length, descending, gives_places=False))


def _extreme(x: Layout, *, out: Layout, axis: int, largest: bool) -> Plan | None:
    if x.dtype.itemsize < 4 and x.dtype not in dtypes.HALF and x.strides[axis] == 1:
        return None  # NumPy reads these as they are
    return _plan_order(x, out, axis, _Order(1, largest, not largest, gives_values=False))


tuned(prims.argmax)(partial(_extreme, largest=True))
tuned(prims.argmin)(partial(_extreme, largest=False))
