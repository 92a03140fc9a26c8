"""Turns a batch into steps, checking every handle and view. A refused batch changes nothing."""

from collections.abc import Callable

from opwire.prims import dtypes
from opwire.prims.layout import dense
from opwire.wire.calls import layout_from
from opwire.wire.errors import InvalidRequestError, LimitError, OpwireError
from opwire.wire.messages import MAX_INLINE_BYTES, Batch, Instruction
from opwire_service.engine.planner import write_directly
from opwire_service.engine.plans import Planned
from opwire_service.engine.registry import Registry
from opwire_service.engine.steps import Compute, HoldForDownload, ReadInline, Reserve, Step, Write

PlanLookup = Callable[[bytes], Planned]


def admit(batch: Batch, registry: Registry, plan: PlanLookup, data: list[bytes]) -> list[Step]:
    """The batch's steps, with its new handles entered. Inline reads will append to `data`."""
    buffers_before = len(registry.buffers)
    try:
        steps: list[Step] = [
            Reserve(registry, x.handle, registry.create(x.handle, dense(dtypes.uint8, (x.size,))))
            for x in batch.uploads
        ]
        steps += [_step(instruction, registry, plan) for instruction in batch.instructions]
        if batch.reads:
            steps += _reads(batch, registry, data)
    except BaseException as error:
        while len(registry.buffers) > buffers_before:
            registry.buffers.popitem()
        if isinstance(error, TypeError | ValueError) and not isinstance(error, OpwireError):
            raise InvalidRequestError(str(error)) from None
        raise
    if batch.free and any(not step.small and step.targets for step in steps):
        return write_directly(
            steps, {registry.buffers[n] for n in batch.free if n in registry.buffers}
        )
    return steps


def _step(instruction: Instruction, registry: Registry, plan: PlanLookup) -> Step:
    planned = plan(bytes(instruction.signature))
    call = planned.call
    if len(instruction.inputs) != len(call.inputs) or len(instruction.outputs) != len(call.outputs):
        raise InvalidRequestError(
            f"{call.primitive.name}: got {len(instruction.inputs)} operands and "
            f"{len(instruction.outputs)} output handles; "
            f"expected {len(call.inputs)} and {len(call.outputs)}"
        )
    inputs = list(map(registry.resolve, instruction.inputs, call.inputs))
    if planned.plan is not None:
        outputs = list(map(registry.create, instruction.outputs, call.outputs))
        return Compute(planned, inputs, outputs, instruction.site)
    write = Write(planned, inputs, instruction.site)
    if any(target.buffer is None for target in write.targets):
        raise InvalidRequestError("copy_into: a target is a constant; expected a handle")
    return write


def _reads(batch: Batch, registry: Registry, data: list[bytes]) -> list[Step]:
    steps: list[Step] = []
    downloads: dict[int, None] = {}
    inline_bytes = 0
    for read in batch.reads:
        layout = layout_from(read.layout)
        source = registry.resolve(read.source, layout)
        if read.download is None:
            inline_bytes += layout.nbytes
            steps.append(ReadInline(source, data))
        elif read.download in downloads or read.download in registry.downloads:
            raise InvalidRequestError(f"download {read.download} is in use; expected a new handle")
        else:
            downloads[read.download] = None
            steps.append(HoldForDownload(source, registry, read.download))
    if inline_bytes > MAX_INLINE_BYTES:
        raise LimitError(
            f"the reads total {inline_bytes} bytes; a reply carries at most {MAX_INLINE_BYTES}, "
            "so give the large ones a `download` handle"
        )
    registry.downloads.update(downloads)
    return steps
