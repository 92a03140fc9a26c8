"""Lets a kernel that takes plain float32 serve 16-bit floats and other strides, through scratch."""

from collections.abc import Callable, Sequence

from opwire import prims
from opwire.prims.dtypes import accumulator
from opwire.prims.layout import Layout, dense
from opwire_kernels.arrays import Array, array_over, outputs_of
from opwire_kernels.table import Plan, plan_call


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % 64


def plain(layout: Layout, *, keeps_strides: bool = False) -> Layout:
    """`layout` if it is wide and contiguous, or wide and `keeps_strides`; else one that is."""
    wide = accumulator(layout.dtype)
    if wide is layout.dtype and (keeps_strides or layout.contiguous):
        return layout
    return dense(wide, layout.shape)


def in_order(layout: Layout, order: Sequence[int]) -> Layout:
    """`layout` if it has no gaps and has its axes in `order`; else one that is so."""
    if layout.permuted(order).contiguous:
        return layout
    return dense(layout.dtype, layout.shape, tuple(order))


def wide_in_order(layout: Layout, order: Sequence[int]) -> Layout:
    """`layout` if it is wide, has no gaps and has its axes in `order`; else one that is so."""
    if (wide := accumulator(layout.dtype)) is layout.dtype:
        return in_order(layout, order)
    return dense(wide, layout.shape, tuple(order))


def conversion(source: Layout, target: Layout) -> Callable[..., object]:
    return plan_call(prims.cast, [source], (target,), {"dtype": target.dtype}).run


def staged(
    plan: Plan,
    actual: Sequence[Layout],
    planned: Sequence[Layout],
    loaders: Sequence[Callable[..., object]] = (),
) -> Plan:
    """Run a plan made for the `planned` layouts on `actual` ones. Each ends with the output.

    Of several outputs, only the first is listed. `loaders` fill the first inputs, where a
    cast would not do.
    """
    # Where in the scratch each differing operand goes.
    places: dict[int, int] = {}
    size = aligned(plan.scratch)
    for position, (have, want) in enumerate(zip(actual, planned, strict=True)):
        if have is not want:
            places[position] = size
            size += aligned(want.nbytes)
    if not places:
        return plan
    last = len(actual) - 1
    loads = {
        at: loaders[at] if at < len(loaders) else conversion(actual[at], planned[at])
        for at in places
        if at != last
    }
    unload = conversion(planned[last], actual[last]) if last in places else None

    def through_scratch(inner: Callable[..., object]) -> Callable[..., object]:
        def run(
            *inputs: Array, out: Array | tuple[Array, ...], scratch: Array, **rest: object
        ) -> None:
            first, *others = outputs_of(out)
            arrays = [*inputs, first]
            for position, start in places.items():
                arrays[position] = array_over(scratch[start:], planned[position])
            for position, load in loads.items():
                load(inputs[position], out=arrays[position])
            results = (arrays[last], *others) if others else arrays[last]
            lent = {"scratch": scratch} if plan.scratch else {}
            inner(*arrays[:last], out=results, **lent, **rest)
            if unload:
                unload(arrays[last], out=first)

        return run

    if plan.packing and plan.packing.position in places:
        plan = plan._replace(packing=None)
    return wrapped(plan, through_scratch)._replace(scratch=size)


def wrapped(plan: Plan, wrap: Callable[[Callable[..., object]], Callable[..., object]]) -> Plan:
    """`plan` with both of its routes wrapped: the usual one, and that for a packed input."""
    packing = plan.packing and plan.packing._replace(run=wrap(plan.packing.run))
    return plan._replace(run=wrap(plan.run), packing=packing)
