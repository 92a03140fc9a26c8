"""The steps of a job. Each takes all the memory it needs before it writes anything."""

from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from typing import Protocol

from opwire.wire.messages import Failure
from opwire.wire.pieces import pieces_of
from opwire_kernels.arrays import Array
from opwire_service.engine.memory.account import BOOKKEEPING_BYTES, Account
from opwire_service.engine.memory.allocator import block_size
from opwire_service.engine.memory.buffers import Buffer, PendingError, Snapshot, Source, View
from opwire_service.engine.memory.packing import prepacked_weight
from opwire_service.engine.memory.registry import INCOMPLETE, Filling, Registry
from opwire_service.engine.planning.plans import SMALL_BYTES, Pace, Planned, Usage
from opwire_service.engine.scheduling.overflow import note_overflow

_array_of = attrgetter("array")


class Step(Protocol):
    small: bool
    site: int
    pace: Pace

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

    def run(self, account: Account) -> None: ...


class _Base:
    __slots__ = ()
    inputs: Sequence[Source] = ()
    # Buffers that the step fills, and existing ones that it writes into.
    outputs: Sequence[Buffer] = ()
    targets: Sequence[Source] = ()
    site = 0
    pace = Pace(Usage(), 0)  # of no primitive

    @property
    def demand(self) -> int:
        return sum(block_size(output.layout.nbytes) for output in self.outputs)


def mark_failed(step: Step, failure: Failure, pending_error: PendingError) -> None:
    """Leave the marks of a step that failed, or whose input did."""
    if isinstance(step, Fused):
        step.salvage(failure, pending_error)
        return
    _mark(step, failure, pending_error)


def _mark(step: Step, failure: Failure, pending_error: PendingError) -> None:
    for output in step.outputs:
        output.release()
        output.error_state = failure
    for target in step.targets:
        if target.buffer is not None and not isinstance(target.error_state, Failure):
            target.buffer.error_state = pending_error


class Compute(_Base):
    """Run a kernel into new buffers."""

    __slots__ = ("inputs", "outputs", "pace", "planned", "site", "small")

    def __init__(
        self, planned: Planned, inputs: Sequence[Source], outputs: Sequence[Buffer], site: int
    ) -> None:
        self.planned = planned
        self.small = planned.small
        self.pace = planned.pace
        self.inputs = inputs
        self.outputs = outputs
        self.site = site

    @property
    def name(self) -> str:
        return self.planned.name

    @property
    def demand(self) -> int:
        plan = self.planned.plan
        return super().demand + (plan.scratch + plan.temporaries if plan else 0)

    def run(self, account: Account) -> None:
        outputs = self.outputs
        out = outputs[0].allocate() if len(outputs) == 1 else tuple(x.allocate() for x in outputs)
        self._run_kernel(account, list(map(_array_of, self.inputs)), out)

    def _run_kernel(self, account: Account, arrays: list[Array], out: object) -> None:
        run, scratch_bytes, temporaries, _, packing = self.planned.plan  # type: ignore[misc]
        if (
            packing
            and (packed := prepacked_weight(self.inputs[packing.position], packing)) is not None
        ):
            run, arrays[packing.position] = packing.run, packed
        if not scratch_bytes and temporaries < SMALL_BYTES:
            run(*arrays, out=out)
            return
        account.reserve(temporaries)
        scratch = None
        try:
            if scratch_bytes:
                scratch = account.allocate(block_size(scratch_bytes))
                run(*arrays, out=out, scratch=scratch)
            else:
                run(*arrays, out=out)
        finally:
            account.unreserve(temporaries)
            if scratch is not None:
                account.release(scratch)


class ComputeInto(Compute):
    """Run a kernel straight into the views that its results were about to be copied to."""

    def __init__(
        self, compute: Compute, targets: Sequence[Source], parts: Sequence[Step] = ()
    ) -> None:
        super().__init__(compute.planned, [*compute.inputs, *targets], [], compute.site)
        self.targets = targets
        # The call and the write that it stands for.
        self.parts = parts

    def run(self, account: Account) -> None:
        for target in self.targets:
            assert target.buffer is not None
            target.buffer.prepare_for_write()
        arrays, count = [source.array for source in self.inputs], len(self.targets)
        out = arrays[-1] if count == 1 else tuple(arrays[-count:])
        self._run_kernel(account, arrays[:-count], out)


class ComputeOver(Compute):
    """Run a kernel into the block of an input that nothing will read again."""

    def __init__(self, compute: Compute, donor: Buffer) -> None:
        super().__init__(compute.planned, compute.inputs, compute.outputs, compute.site)
        self.donor = donor

    @property
    def demand(self) -> int:
        return 0

    def run(self, account: Account) -> None:
        arrays, donor, (result,) = list(map(_array_of, self.inputs)), self.donor, self.outputs
        result.array = View(donor, result.layout, 0).array
        self._run_kernel(account, arrays, result.array)
        result.block, donor.block = donor.block, None


class Fused(Compute):
    """Run `whole` in place of `parts`. It falls back on them, so that it fails as they would."""

    def __init__(self, whole: Compute, parts: Sequence["Compute | Write"]) -> None:
        super().__init__(whole.planned, whole.inputs, whole.outputs, whole.site)
        self.targets = whole.targets
        self.whole = whole
        self.parts = deque(parts)
        self._starved = False
        self._current: Step | None = None

    @property
    def name(self) -> str:
        return (self._current or self.whole).name

    def run(self, account: Account) -> None:
        try:
            return self.whole.run(account)
        except MemoryError:
            if not self._starved:  # its job waits for other streams, and tries once more
                self._starved = True
                raise
        for output in self.outputs:
            output.release()
        # Each part lets go of the inputs that it is the last to use.
        self.inputs = ()
        del self.whole
        while self.parts:
            self._current = part = self.parts.popleft()
            self.site = part.site
            part.run(account)
        return None

    def salvage(self, failure: Failure, pending_error: PendingError) -> None:
        """Run the parts that the failure does not reach: a skipped write keeps the old values."""
        if self._current is not None:
            _mark(self._current, failure, pending_error)
        elif not any(part.targets for part in self.parts):
            _mark(self, failure, pending_error)
            return
        while self.parts:
            part = self.parts.popleft()
            written = (part.outputs or part.targets)[0]
            assert written.buffer is not None
            try:
                if any(isinstance(source.error_state, Failure) for source in part.inputs):
                    _mark(part, failure, pending_error)
                else:
                    part.run(written.buffer.account)
            except Exception:  # the stream reports only its first failure
                _mark(part, failure, pending_error)


class WatchedCompute(Compute):
    """Run a kernel, and set a flag to 1 if it makes inf or NaN from finite inputs."""

    def __init__(self, compute: Compute, flag: Source) -> None:
        super().__init__(compute.planned, compute.inputs, compute.outputs, compute.site)
        self._flag = flag

    def run(self, account: Account) -> None:
        super().run(account)
        note_overflow(self._flag, map(_array_of, self.inputs), map(_array_of, self.outputs))


class Write(_Base):
    """`copy_into`: write sources into views of existing buffers, all or none."""

    name = "copy_into"

    def __init__(self, planned: Planned, inputs: list[Source], site: int) -> None:
        self.planned = planned
        self.small = planned.small
        self.pace = planned.pace
        self.inputs = inputs
        self.targets = inputs[: len(inputs) // 2]
        self.sources = inputs[len(inputs) // 2 :]
        self.site = site

    def run(self, account: Account) -> None:
        written = {target.buffer for target in self.targets}
        for buffer in written:
            assert buffer is not None
            buffer.prepare_for_write()
        sources, memory = self.sources, account.memory
        overlap = sum(source.array.nbytes for source in sources if source.buffer in written)
        account.reserve(overlap)
        try:
            values = [memory.copy(x.array) if x.buffer in written else x.array for x in sources]
            memory.assign([target.array for target in self.targets], values)
        finally:
            account.unreserve(overlap)


class Reserve(_Base):
    """Find the memory for an upload."""

    name = "upload"
    small = True

    def __init__(self, registry: Registry, handle: int, buffer: Buffer) -> None:
        self._registry = registry
        self._handle = handle
        self.outputs = (buffer,)

    def run(self, account: Account) -> None:
        (buffer,) = self.outputs
        buffer.allocate()
        account.memory.settle()
        buffer.error_state = INCOMPLETE if buffer.layout.nbytes else None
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

    def run(self, account: Account) -> None:
        array = self.inputs[0].array
        if array.nbytes > BOOKKEEPING_BYTES:
            account.require_overdraft(array.nbytes)
        self._data.append(b"".join(pieces_of(account.memory.to_host(array))))


class HoldForDownload(_Base):
    """Keep a view as it stands until its download is freed."""

    name = "read"
    small = True

    def __init__(self, source: Source, registry: Registry, handle: int) -> None:
        self.inputs = (source,)
        self._downloads = registry.downloads
        self._handle = handle

    def run(self, account: Account) -> None:
        account.require_overdraft(0)
        snapshot = Snapshot(self.inputs[0], account)
        account.memory.settle()
        if self._handle in self._downloads:  # else it was freed while it was queued
            self._downloads[self._handle] = snapshot
