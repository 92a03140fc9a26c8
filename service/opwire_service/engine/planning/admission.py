"""Turns a batch into steps, checking every handle and view. A refused batch changes nothing."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

from opwire.prims import dtypes
from opwire.prims.layout import dense
from opwire.wire.calls import layout_from
from opwire.wire.errors import InvalidRequestError, LimitError
from opwire.wire.messages import MAX_INLINE_BYTES, MAX_OPERANDS, Batch
from opwire_service.engine.memory.buffers import Buffer
from opwire_service.engine.memory.registry import Registry
from opwire_service.engine.planning.instructions import refuse_if_malformed, step_of, writable
from opwire_service.engine.planning.linking import LEAST_CALLS, Linking
from opwire_service.engine.planning.planner import improved
from opwire_service.engine.planning.plans import Planned, Plans
from opwire_service.engine.planning.programs import Define, Program
from opwire_service.engine.planning.signatures import REPLAY
from opwire_service.engine.scheduling.linked import LinkedStep
from opwire_service.engine.scheduling.replays import Replay
from opwire_service.engine.scheduling.steps import (
    Compute,
    HoldForDownload,
    ReadInline,
    Reserve,
    Step,
    WatchedCompute,
)

_FLAG = dense(dtypes.float32, ())
_is_small, _inputs_of = attrgetter("small"), attrgetter("inputs")


def admit(
    batch: Batch,
    signatures: list[bytes],
    registry: Registry,
    plans: Plans,
    data: list[bytes],
    planned: dict[bytes, Planned] | None,
    programs: Sequence[Program],
) -> tuple[list[Step], list[Replay | LinkedStep]]:
    """The batch's steps and those among them that take turns, with its new handles entered.

    Inline reads will append to `data`.
    """
    calls = batch.work
    if (operands := sum(map(len, map(_inputs_of, calls)))) > MAX_OPERANDS:
        raise _too_many(operands)
    known: Mapping[Any, Planned] = ChainMap[Any, Planned](planned, plans) if planned else plans
    buffers_before = len(registry.buffers)
    long_steps: list[Replay | LinkedStep] = []
    # The position of each call that is a step of its own.
    positions: dict[Step, int] = {}
    flag = None
    try:
        steps: list[Step] = [
            Reserve(registry, x.handle, registry.create(x.handle, dense(dtypes.uint8, (x.size,))))
            for x in batch.uploads
        ]
        for program in programs:
            program.enter(registry)
            steps.append(Define(program))
        if batch.overflow_flag is not None:
            flag = writable(registry.resolve(batch.overflow_flag, _FLAG))
        planned_calls = list(map(known.__getitem__, signatures))
        linking, position = _linking(batch, signatures, planned_calls, registry, plans), 0
        while position < len(calls):
            if linking and (linked := linking.step_at(position)):
                steps.append(linked)
                long_steps.append(linked)
                position += len(linked.calls)
                continue
            if signatures[position] != REPLAY:
                steps.append(step := step_of(calls[position], planned_calls[position], registry))
                positions[step] = position
            else:
                replay = Replay(calls[position], registry, flag, profiled=batch.profile)
                steps.append(replay)
                long_steps.append(replay)
                if (operands := operands + len(replay.program.captured)) > MAX_OPERANDS:
                    raise _too_many(operands)
            position += 1
        if batch.reads:
            steps += _reads(batch, registry, data)
        if flag is not None:
            steps = [WatchedCompute(x, flag) if isinstance(x, Compute) else x for x in steps]
        elif batch.free and positions and not all(map(_is_small, steps)):
            steps = improved(steps, _dead(batch, registry), plans, eager=True)
            if linking:
                linking.remember(steps, positions)
    except BaseException as error:
        while len(registry.buffers) > buffers_before:
            registry.buffers.popitem()
        refuse_if_malformed(error)
        raise
    return steps, long_steps


def _linking(
    batch: Batch, signatures: list[bytes], planned: list[Planned], registry: Registry, plans: Plans
) -> Linking | None:
    """To be timed or watched for overflow, each call needs a step of its own."""
    linker = plans.device.linker
    if len(planned) < LEAST_CALLS or not linker or batch.profile or batch.overflow_flag is not None:
        return None
    return Linking(batch, signatures, planned, linker, registry, plans)


def _dead(batch: Batch, registry: Registry) -> set[Buffer]:
    """The buffers that the batch frees, but for those that a program keeps."""
    dead = {registry.buffers[handle] for handle in batch.free if handle in registry.buffers}
    for program in registry.programs:
        dead -= dead & program.captured_set
    return dead


def _too_many(operands: int) -> LimitError:
    return LimitError(f"the batch has {operands} operands; the most is {MAX_OPERANDS}")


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
