"""Rewrites a batch's steps into ones that give the same values for less work."""

from collections import Counter
from collections.abc import Collection

from opwire_kernels.in_place import IN_PLACE
from opwire_service.engine.buffers import Buffer, Source, View
from opwire_service.engine.plans import Plans
from opwire_service.engine.steps import Compute, ComputeInto, Step, Write


def improved(
    steps: list[Step], dead: Collection[Buffer], plans: Plans, *, eager: bool
) -> list[Step]:
    """Steps that give the same values. Nothing but `steps` will see the buffers in `dead`.

    `eager` steps run once, so small ones are not worth the planning.
    """
    if eager and not any(not step.small and step.targets for step in steps):
        return steps
    return _write_directly(steps, dead)


def _write_directly(steps: list[Step], freed: Collection[Buffer]) -> list[Step]:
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
            and all(result in freed and uses[result] == 1 for result in last.outputs)
            and _can_write_into(last, step)
        ):
            merged[-1] = ComputeInto(last, step.targets)
        else:
            merged.append(step)
    return merged


def _can_write_into(compute: Compute, write: Write) -> bool:
    allowed = IN_PLACE.get(compute.planned.call.primitive)
    if allowed is None or len({target.buffer for target in write.targets}) < len(write.targets):
        return False
    return all(
        _place(target)[0] is result.layout
        and all(
            position in positions and _place(source) == _place(target)
            for position, source in enumerate(compute.inputs)
            if source.buffer is target.buffer
        )
        for target, result, positions in zip(write.targets, compute.outputs, allowed, strict=True)
    )


def _place(source: Source) -> tuple[object, int]:
    assert isinstance(source, Buffer | View)
    return source.layout, source.offset if isinstance(source, View) else 0
