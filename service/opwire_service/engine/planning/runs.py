"""Turns a step that the planner has merged from several calls into a run to remember."""

from collections.abc import Sequence

import numpy as np

from opwire_kernels.linking import Linked, Linker
from opwire_service.engine.memory.buffers import Buffer, Constant, Source, View
from opwire_service.engine.planning.dataflow import held, offset_of
from opwire_service.engine.planning.plans import SMALL_BYTES, Run
from opwire_service.engine.scheduling.steps import Compute, ComputeInto, ComputeOver, Fused, Step


def parts_of(step: Step) -> Sequence[Step]:
    """The steps that it was merged from, in their order."""
    return step.parts if isinstance(step, Fused | ComputeInto) else ()


def run_of(step: Step, linked: Linked, given: list[Buffer], linker: Linker) -> Run | None:
    """`linked` has the step's calls. None if the step would not do for all that link alike."""
    whole = step.whole if isinstance(step, Fused) else step
    assert isinstance(whole, Compute)
    plan = whole.planned.plan
    written = {given[position] for position in linked.written}
    if (
        plan is None
        or plan.temporaries >= SMALL_BYTES
        or len(set(given)) < len(given)
        or len(whole.outputs) != len(linked.results)
        # The planner leaves out a write to a buffer that it knows to be freed.
        or written != {target.buffer for target in whole.targets}
    ):
        return None
    constants = [x for part in parts_of(step) for x in part.inputs if isinstance(x, Constant)]
    # The arena is slot 0, and holds only the scratch.
    slots = {x: slot for slot, x in enumerate([*given, *constants, *whole.outputs], 1)}
    donor = whole.donor if isinstance(whole, ComputeOver) else None
    inputs = whole.inputs[: len(whole.inputs) - len(whole.targets)]
    operands = [_viewed(x) for x in (*inputs, *(whole.targets or whole.outputs))]
    places = [(slots[x.buffer or x], _offset(x) * x.layout.dtype.itemsize) for x in operands]
    layouts = [x.layout for x in operands]
    weight = None
    if plan.packing and (source := operands[plan.packing.position]).buffer is not None:
        weight = (given.index(source.buffer), source.layout, _offset(source))
    return Run(
        whole.planned,
        plan,
        linker.routine(plan, layouts[: len(inputs)], layouts[len(inputs) :], None),
        np.array([*places, (0, 0)], np.int64).tobytes(),
        None if donor is None else given.index(donor),
        weight,
    )


def _viewed(source: Source) -> Buffer | View | Constant:
    return source if isinstance(source, Constant) else held(source)


def _offset(source: Buffer | View | Constant) -> int:
    return source.offset if isinstance(source, Constant) else offset_of(source)
