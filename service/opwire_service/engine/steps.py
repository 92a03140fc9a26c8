"""The steps of a job. Each takes all the memory it needs before it writes anything."""

from collections.abc import Sequence
from typing import Protocol

from opwire.wire.messages import Failure
from opwire.wire.pieces import pieces_of
from opwire_kernels.arrays import Array
from opwire_service.engine.allocator import Allocator, block_size
from opwire_service.engine.buffers import Buffer, Incident, Snapshot, Source
from opwire_service.engine.plans import SMALL_BYTES, Planned
from opwire_service.engine.registry import INCOMPLETE, Filling, Registry


class Step(Protocol):
    # Whether it may run on the thread that submitted it.
    small: bool
    site: int

    @property
    def name(self) -> str: ...
    @property
    def inputs(self) -> Sequence[Source]: ...
    @property
    def outputs(self) -> Sequence[Buffer]: ...
    @property
    def targets(self) -> Sequence[Source]: ...

    @property
    def demand(self) -> int:
        """The bytes that it will ask the allocator for."""

    def run(self, allocator: Allocator) -> None: ...


class _Base:
    __slots__ = ()
    inputs: Sequence[Source] = ()
    # Buffers that the step fills, and existing ones that it writes into.
    outputs: Sequence[Buffer] = ()
    targets: Sequence[Source] = ()
    site = 0

    @property
    def demand(self) -> int:
        return sum(block_size(output.layout.nbytes) for output in self.outputs)


def abandon(step: Step, incident: Incident) -> None:
    """Leave the marks of a step that failed, or whose input did."""
    for output in step.outputs:
        output.release()
        output.trouble = incident.failure
    for target in step.targets:
        if target.buffer is not None and not isinstance(target.trouble, Failure):
            target.buffer.trouble = incident


class Compute(_Base):
    """Run a kernel into new buffers."""

    __slots__ = ("inputs", "outputs", "planned", "site", "small")

    def __init__(
        self, planned: Planned, inputs: list[Source], outputs: list[Buffer], site: int
    ) -> None:
        self.planned = planned
        self.small = planned.small
        self.inputs = inputs
        self.outputs = outputs
        self.site = site

    @property
    def name(self) -> str:
        return self.planned.call.primitive.name

    @property
    def demand(self) -> int:
        plan = self.planned.plan
        return super().demand + (plan.scratch + plan.temporaries if plan else 0)

    def run(self, allocator: Allocator) -> None:
        outputs = self.outputs
        out = outputs[0].allocate() if len(outputs) == 1 else tuple(x.allocate() for x in outputs)
        self._run_kernel(allocator, [source.array for source in self.inputs], out)

    def _run_kernel(self, allocator: Allocator, arrays: list[Array], out: object) -> None:
        run, scratch_bytes, temporaries = self.planned.plan  # type: ignore[misc]
        if not scratch_bytes and temporaries < SMALL_BYTES:
            run(*arrays, out=out)
            return
        allocator.reserve(temporaries)
        scratch = None
        try:
            if scratch_bytes:
                scratch = allocator.allocate(block_size(scratch_bytes))
                run(*arrays, out=out, scratch=scratch)
            else:
                run(*arrays, out=out)
        finally:
            allocator.unreserve(temporaries)
            if scratch is not None:
                allocator.release(scratch)


class ComputeInto(Compute):
    """Run a kernel straight into the views that its results were about to be copied to."""

    def __init__(self, compute: Compute, targets: Sequence[Source]) -> None:
        super().__init__(compute.planned, [*compute.inputs, *targets], [], compute.site)
        self.targets = targets

    def run(self, allocator: Allocator) -> None:
        for target in self.targets:
            assert target.buffer is not None
            target.buffer.prepare_for_write()
        arrays, count = [source.array for source in self.inputs], len(self.targets)
        out = arrays[-1] if count == 1 else tuple(arrays[-count:])
        self._run_kernel(allocator, arrays[:-count], out)


class Write(_Base):
    """`copy_into`: write sources into views of existing buffers, all or none."""

    name = "copy_into"

    def __init__(self, planned: Planned, inputs: list[Source], site: int) -> None:
        self.small = planned.small
        self.inputs = inputs
        self.targets = inputs[: len(inputs) // 2]
        self.sources = inputs[len(inputs) // 2 :]
        self.site = site

    def run(self, allocator: Allocator) -> None:
        written = {target.buffer for target in self.targets}
        for buffer in written:
            assert buffer is not None
            buffer.prepare_for_write()
        sources = self.sources
        overlap = sum(source.array.nbytes for source in sources if source.buffer in written)
        allocator.reserve(overlap)
        try:
            values = [x.array.copy() if x.buffer in written else x.array for x in sources]
            for target, value in zip(self.targets, values, strict=True):
                target.array[...] = value
        finally:
            allocator.unreserve(overlap)


class Reserve(_Base):
    """Find the memory for an upload."""

    name = "upload"
    small = True

    def __init__(self, registry: Registry, handle: int, buffer: Buffer) -> None:
        self._registry = registry
        self._handle = handle
        self.outputs = (buffer,)

    def run(self, allocator: Allocator) -> None:
        (buffer,) = self.outputs
        buffer.allocate()
        buffer.trouble = INCOMPLETE if buffer.layout.nbytes else None
        self._registry.uploads[self._handle] = Filling(buffer)
        if self._registry.buffers.get(self._handle) is not buffer:  # freed while it was queued
            self._registry.uploads.pop(self._handle, None)


class ReadInline(_Base):
    """Copy a view's bytes into the reply."""

    name = "read"
    small = True

    def __init__(self, source: Source, data: list[bytes]) -> None:
        self.inputs = (source,)
        self._data = data

    def run(self, allocator: Allocator) -> None:
        self._data.append(b"".join(pieces_of(self.inputs[0].array)))


class HoldForDownload(_Base):
    """Keep a view as it stands until its download is freed."""

    name = "read"
    small = True

    def __init__(self, source: Source, registry: Registry, handle: int) -> None:
        self.inputs = (source,)
        self._downloads = registry.downloads
        self._handle = handle

    def run(self, allocator: Allocator) -> None:
        if self._handle in self._downloads:  # else it was freed while it was queued
            self._downloads[self._handle] = Snapshot(self.inputs[0])
