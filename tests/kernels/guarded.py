"""Runs a tuned kernel beside the reference one, with guard regions round everything it is given."""

from types import FunctionType, SimpleNamespace

import numpy as np

from opwire.prims.layout import strided
from opwire.wire.calls import Call
from opwire_kernels.arrays import array_over
from opwire_kernels.cpu.tapes import Routine, Tape
from opwire_kernels.devices import open_device
from opwire_kernels.table import TUNED, plan_call
from tests.operators.table import assert_matches

GUARD = 256
# NaN in every floating-point type, so that a stray read shows in the result.
POISON = 0xFF

open_device("cpu")


class Guarded:
    def __init__(self, nbytes):
        memory = np.full(nbytes + 2 * GUARD + 64, POISON, np.uint8)
        start = GUARD + -memory.ctypes.data % 64
        self.inside = memory[start : start + nbytes]
        self._outside = (memory[:start], memory[start + nbytes :])

    def check(self):
        assert all((part == POISON).all() for part in self._outside), "a kernel wrote out of bounds"


def layout_of(array):
    return strided(
        array.dtype, array.shape, tuple(step // array.itemsize for step in array.strides)
    )


def _between_guards(array):
    layout = layout_of(array)
    memory = Guarded((layout.highest - layout.lowest + 1) * array.itemsize).inside
    placed = array_over(memory, layout, -layout.lowest)
    placed[...] = array
    return placed


def _run(plan, call, arrays):
    regions = [Guarded(layout.nbytes) for layout in call.outputs]
    outputs = tuple(
        array_over(x.inside, layout) for x, layout in zip(regions, call.outputs, strict=True)
    )
    scratch = Guarded(plan.scratch)
    extra = {"scratch": scratch.inside} if plan.scratch else {}
    with np.errstate(all="ignore"):
        plan.run(*arrays, out=outputs[0] if len(outputs) == 1 else outputs, **extra)
    for region in (*regions, scratch):
        region.check()
    return outputs


def _recorded(plan, call, arrays, is_packed):
    """The results of the plan's recording, or None if it has none."""
    routine = Routine(plan, list(map(layout_of, arrays)), call.outputs)
    if not routine.record(is_packed):
        return None
    regions = [Guarded(nbytes) for nbytes in (*(x.nbytes for x in call.outputs), plan.scratch)]
    blocks = [*arrays, *(x.inside for x in regions)]
    places = np.int64([(slot, 0) for slot in range(len(blocks))]).tobytes()
    tape = Tape([routine], places, len(blocks))
    tape.bind(blocks, [], [0], [arrays[plan.packing.position] if is_packed else None])
    tape.run(0, 1, 1.0)
    for region in regions:
        region.check()
    return [array_over(x.inside, layout) for x, layout in zip(regions, call.outputs, strict=False)]


def _bytes_of(results):
    return [x.tobytes() for x in results]


def run_tuned(primitive, *arrays, order=None, **attrs):
    call = Call(primitive, list(map(layout_of, arrays)), attrs, order)
    out = call.outputs[0] if len(call.outputs) == 1 else call.outputs
    plan = TUNED[primitive](*call.inputs, out=out, **call.attrs)
    assert plan is not None, "the tuned kernel declined"
    return run_both_ways(plan, call, arrays)


def run_both_ways(plan, call, arrays):
    """The results, which a packed operand or a recording must leave the same to the bit."""
    arrays = list(map(_between_guards, arrays))
    results = _run(plan, call, arrays)
    if packing := plan.packing:
        packed = Guarded(packing.nbytes)
        packing.pack(arrays[packing.position], out=packed.inside)
        packed.check()
        arrays[packing.position] = packed.inside
        again = _run(plan._replace(run=packing.run), call, arrays)
        assert _bytes_of(again) == _bytes_of(results)
    # A bare launch records as itself.
    if isinstance(plan.run, FunctionType):
        recorded = _recorded(plan, call, arrays, bool(packing))
        assert recorded is None or _bytes_of(recorded) == _bytes_of(results)
    return results


def run_fusion(plan, out, arrays):
    return _run(plan, SimpleNamespace(outputs=[out]), list(map(_between_guards, arrays)))[0]


def assert_agrees_with_reference(primitive, *arrays, order=None, looseness=1, **attrs):
    call = Call(primitive, list(map(layout_of, arrays)), attrs, order)
    plan = plan_call(primitive, call.inputs, call.outputs, call.attrs, use_tuned=False)
    results = run_tuned(primitive, *arrays, order=order, **attrs)
    for got, expected in zip(results, _run(plan, call, arrays), strict=True):
        assert_matches(got, expected, looseness)


def random_array(rng, shape, dtype):
    """Normal values that lie, half of the time, in a shuffled, reversed or gapped memory order."""
    values = rng.standard_normal(shape).astype(dtype)
    if rng.random() < 0.5:
        return values
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, -1, 2], len(shape))
    holder = np.empty([shape[axis] * abs(steps[axis]) for axis in order], dtype)
    view = holder.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)]
    view[...] = values
    return view
