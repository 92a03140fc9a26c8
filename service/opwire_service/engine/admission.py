"""Turns a batch into steps, checking every handle and view. A refused batch changes nothing."""

from collections import ChainMap
from collections.abc import Mapping
from operator import attrgetter

from opwire.prims import dtypes
from opwire.prims.layout import dense
from opwire.wire.calls import layout_from
from opwire.wire.errors import InvalidRequestError, LimitError, OpwireError
from opwire.wire.messages import MAX_INLINE_BYTES, MAX_OPERANDS, Batch, Instruction
from opwire_service.engine.buffers import Source
from opwire_service.engine.planner import improved
from opwire_service.engine.plans import Planned, Plans
from opwire_service.engine.registry import Registry
from opwire_service.engine.steps import (
    Compute,
    HoldForDownload,
    ReadInline,
    Reserve,
    Step,
    WatchedCompute,
    Write,
)

_FLAG = dense(dtypes.float32, ())
_is_small = attrgetter("small")


def admit(
    batch: Batch,
    registry: Registry,
    plans: Plans,
    data: list[bytes],
    planned: dict[bytes, Planned] | None = None,
) -> list[Step]:
    """The batch's steps, with its new handles entered. Inline reads will append to `data`."""
    if (operands := sum([len(x.inputs) for x in batch.instructions])) > MAX_OPERANDS:
        raise LimitError(f"the batch has {operands} operands; the most is {MAX_OPERANDS}")
    known = ChainMap(planned, plans) if planned else plans
    buffers_before = len(registry.buffers)
    try:
        steps: list[Step] = [
            Reserve(registry, x.handle, registry.create(x.handle, dense(dtypes.uint8, (x.size,))))
            for x in batch.uploads
        ]
        if batch.overflow_flag is not None:
            flag = _writable(registry.resolve(batch.overflow_flag, _FLAG))
        steps += [_step(instruction, registry, known) for instruction in batch.instructions]
        if batch.reads:
            steps += _reads(batch, registry, data)
    except BaseException as error:
        while len(registry.buffers) > buffers_before:
            registry.buffers.popitem()
        if isinstance(error, TypeError | ValueError) and not isinstance(error, OpwireError):
            raise InvalidRequestError(str(error)) from None
        raise
    if batch.overflow_flag is not None:
        return [WatchedCompute(x, flag) if isinstance(x, Compute) else x for x in steps]
    if batch.free and not all(map(_is_small, steps)):
        freed = {registry.buffers[handle] for handle in batch.free if handle in registry.buffers}
        return improved(steps, freed, plans, eager=True)
    return steps


def _step(instruction: Instruction, registry: Registry, plans: Mapping[bytes, Planned]) -> Step:
    planned = plans[bytes(instruction.signature)]
    call = planned.call
    operands, handles = instruction.inputs, instruction.outputs
    if len(operands) != len(call.inputs) or len(handles) != len(call.outputs):
        raise InvalidRequestError(
            f"{call.primitive.name}: got {len(operands)} operands and {len(handles)} output "
            f"handles; expected {len(call.inputs)} and {len(call.outputs)}"
        )
    # Plain loops, and the usual operand looked up in place: this runs for every instruction.
    inputs: list[Source] = []
    for position, layout in enumerate(call.inputs):
        operand = operands[position]
        whole = registry.buffers.get(operand) if type(operand) is int else None
        inputs.append(
            whole if whole and whole.layout is layout else registry.resolve(operand, layout)
        )
    if planned.plan is not None:
        outputs = []
        for position, layout in enumerate(call.outputs):
            outputs.append(registry.create(handles[position], layout))
        return Compute(planned, inputs, outputs, instruction.site)
    write = Write(planned, inputs, instruction.site)
    for target in write.targets:
        _writable(target)
    return write


def _writable(target: Source) -> Source:
    if target.buffer is None or not target.buffer.writable:
        raise InvalidRequestError("a target is a constant or is published, and so is read-only")
    return target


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
