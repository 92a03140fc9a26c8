"""Rewrites a batch's steps into ones that give the same bits for less work and memory."""

from collections import Counter
from collections.abc import Collection

from opwire_service.engine.memory.buffers import Buffer, Source
from opwire_service.engine.planning.dataflow import Dataflow, coincide, held, lie_alike, offset_of
from opwire_service.engine.planning.groups import fuse
from opwire_service.engine.planning.plans import Plans, Role
from opwire_service.engine.scheduling.steps import (
    Compute,
    ComputeInto,
    ComputeOver,
    Fused,
    Reserve,
    Step,
    Write,
)

# A batch is planned on the thread that serves all clients, so it may not hold that for long.
_MOST_NEW_FUSIONS = 128


def improved(
    steps: list[Step], dead: Collection[Buffer], plans: Plans, *, eager: bool
) -> list[Step]:
    """Steps that give the same values. Nothing but `steps` will see the buffers in `dead`.

    `eager` steps run once, so small ones are not worth the planning. The others are a program's:
    their buffers are only names.
    """
    if not eager:
        return _write_directly(_fused(_needed(steps, dead), dead, plans, eager), dead)
    large = [step for step in steps if not step.small]
    if len(steps) > 1 and any(map(_is_op, large)):
        steps = _reuse_blocks(_fused(steps, dead, plans, eager), dead)
    return _write_directly(steps, dead) if any(step.targets for step in large) else steps


def _is_op(step: Step) -> bool:
    return type(step) is Compute and step.planned.role is Role.OP


def _needed(steps: list[Step], dead: Collection[Buffer]) -> list[Step]:
    """Without the calls that cannot fail and whose results nothing sees."""
    kept: list[Step] = []
    used: set[Buffer | None] = set()
    for step in reversed(steps):
        cannot_fail = type(step) is Compute and step.planned.role is not None
        if not cannot_fail or step.outputs[0] in used or step.outputs[0] not in dead:
            kept.append(step)
            used.update(source.buffer for source in step.inputs)
    return kept[::-1]


def _fused(steps: list[Step], dead: Collection[Buffer], plans: Plans, eager: bool) -> list[Step]:
    flow = Dataflow(steps, dead)
    slots: list[Step | None] = list(steps)
    limit = plans.fusions_planned + _MOST_NEW_FUSIONS
    for root in reversed(flow.nodes):
        if eager and plans.fusions_planned >= limit:
            break
        step = slots[root.position]
        if (
            step is None
            or root.role is None
            or root.role is Role.PRODUCER
            or (eager and step.small)
        ):
            continue
        if any(root.makers) and (group := fuse(root, flow, plans)):
            for member in group[1]:
                slots[member.position] = None
            slots[root.position] = group[0]
    return [step for step in slots if step is not None]


def _reuse_blocks(steps: list[Step], dead: Collection[Buffer]) -> list[Step]:
    """Let each elementwise result take the block of an input that nothing needs after it."""
    # Other streams may still be reading a buffer that an earlier batch made.
    made = (x for step in steps if not isinstance(step, Reserve) for x in step.outputs)
    spare = {x for x in made if x in dead and x.writable}
    is_written = False
    for position in reversed(range(len(steps))):
        step = steps[position]
        if not step.small and isinstance(step, Fused):
            step.whole = _over_an_input(step.whole, spare)
        # A result that is about to be written elsewhere may need no block at all.
        elif not step.small and type(step) is Compute and not is_written:
            steps[position] = _over_an_input(step, spare)
        is_written = type(step) is Write
        for source in step.inputs:
            spare.discard(source.buffer)
    return steps


def _over_an_input(step: Compute, spare: set[Buffer]) -> Compute:
    plan = step.planned.plan
    # Once it has the block, nothing may fail.
    if (
        step.planned.role is not Role.OP
        or step.targets
        or not plan
        or plan.scratch
        or plan.temporaries
    ):
        return step
    (result,) = step.outputs
    for source in step.inputs:
        donor = source.buffer
        if (
            donor is not None
            and donor in spare
            and donor.layout.nbytes == result.layout.nbytes
            and all(coincide(x, result) for x in step.inputs if x.buffer is donor)
        ):
            return ComputeOver(step, donor)
    return step


def _write_directly(steps: list[Step], dead: Collection[Buffer]) -> list[Step]:
    """Merge each call with the write after it, where the write is its results' only use.

    So `x += y` needs no second copy of `x`, and `x[indices] = v` touches only those elements.
    """
    uses = Counter(source.buffer for step in steps for source in step.inputs)
    merged: list[Step] = []
    for step in steps:
        last = merged[-1] if merged else None
        if (
            isinstance(step, Write)
            and type(last) is Compute
            and list(last.outputs) == step.sources
            and all(result in dead and uses[result] == 1 for result in last.outputs)
            and _can_write_into(last, step)
        ):
            merged[-1] = ComputeInto(last, step.targets, (last, step))
        else:
            merged.append(step)
    return merged


def _can_write_into(compute: Compute, write: Write) -> bool:
    allowed = compute.planned.call.primitive.in_place
    if not allowed or len({target.buffer for target in write.targets}) < len(write.targets):
        return False
    return all(
        lie_alike(held(target).layout, result.layout)
        and all(
            position in positions and _place(source) == _place(target)
            for position, source in enumerate(compute.inputs)
            if source.buffer is target.buffer
        )
        for target, result, positions in zip(write.targets, compute.outputs, allowed, strict=True)
    )


def _place(source: Source) -> tuple[object, int]:
    view = held(source)
    return view.layout, offset_of(view)
