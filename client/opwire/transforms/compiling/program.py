"""A recorded function, which one instruction replays on other tensors."""

from collections import Counter
from collections.abc import Callable, Sequence
from operator import attrgetter, mod, mul, sub
from typing import Any, NamedTuple

from opwire.array_api import recording, tracing
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.layout import Layout, dense
from opwire.runtime.backlog import cost_of
from opwire.runtime.batcher import INLINE_BYTE_WEIGHT, INSTRUCTION_WEIGHT
from opwire.runtime.buffers import Buffer, Swaps
from opwire.runtime.sites import calling_site
from opwire.transforms.compiling.borders import with_padding_folded
from opwire.transforms.compiling.channels import with_channels_last
from opwire.transforms.compiling.definition import Window, define
from opwire.transforms.compiling.graph import Use
from opwire.transforms.compiling.recorder import GraphRecorder
from opwire.transforms.compiling.simplify import simplified

# A replay shares its batch with the few calls around it, but not with many other replays.
_MOST_WEIGHT = 128 * INSTRUCTION_WEIGHT
# Each tensor that goes in counts towards a batch's limit on operands.
_SLOT_WEIGHT = 32 * INLINE_BYTE_WEIGHT
# A replay of more multiply-adds is sent at once, so that it runs while the program goes on.
_WORTH_A_BATCH = 2**25

_handle_of, _buffer_of, _layout_of = map(attrgetter, ("handle", "buffer", "layout"))
_context_of, _offset_of, _is_writable = map(attrgetter, ("context", "offset", "writable"))


class _Argument(NamedTuple):
    window: int
    # From the start of the window, in bytes.
    start: int


class _Output(NamedTuple):
    """A view of the buffer at `source` among a replay's windows, then its new buffers."""

    source: int
    layout: Layout
    start: int


class _Made(NamedTuple):
    kind: type[Buffer]
    layout: Layout
    storage_format: Any


class Program:
    """It holds the tensors that the function captured, and is freed when nothing refers to it."""

    def __init__(
        self, recorder: GraphRecorder, arguments: Sequence[Tensor], results: Sequence[Tensor]
    ) -> None:
        self.context = recorder.context
        self._feeds = recorder.feeds
        windows = self._find_windows([Use.of(x) for x in arguments])
        uses = [recorder.use(x) for x in results]
        # cuDNN wants even padding, and for float32 the channels first.
        is_on_cpu = not self.context.transport.info.device.startswith("cuda")
        nodes = with_padding_folded(recorder.nodes) if is_on_cpu else recorder.nodes
        nodes, uses = simplified(nodes, uses, [*recorder.outside, *windows], self.context)
        if is_on_cpu:
            nodes = with_channels_last(nodes, {x.handle for x in uses})
        used = {x.handle for node in nodes for x in node.inputs}
        written = {x.handle for node in nodes for x in node.targets}
        captured = {
            handle: buffer
            for handle, buffer in recorder.outside.items()
            if handle not in windows and handle in used
        }
        self._captured, self._handles = list(captured.values()), list(captured)
        self._checked_at: object = None
        # Those that it read before simplification too: a write under another name would show.
        self._captured_set = recorder.outside.keys() - windows.keys()
        self._captured_targets = {x: captured[x] for x in written & captured.keys()}
        self._written = [number for number, handle in enumerate(windows) if handle in written]
        layouts = {
            handle: layout
            for node in nodes
            for handle, layout in zip(node.outputs, node.prepared.outputs, strict=True)
        }
        made = self._find_outputs(results, uses, windows, layouts)
        self._has_fed = recorder.fed_handle is not None
        if recorder.fed_handle is not None:
            fed = Use(int(recorder.fed_handle), 0, dense(dtypes.uint8, (recorder.fed_bytes,)))
            windows[fed.handle] = Window([fed])
        with recording.recording_to(None):
            self._buffer = define(self.context, nodes, captured, windows, made)
        self._alignments = [window.alignment for window in windows.values()]
        costs = [cost for node in nodes if (cost := node.prepared.cost)]
        self._cost = cost_of(sum(cost.work for cost in costs), "replay", len(nodes), len(costs))
        self._weight = (
            min(sum(node.prepared.weight for node in nodes) + INSTRUCTION_WEIGHT, _MOST_WEIGHT)
            # Constants that were stored count too, and there may be one for each operand.
            + _SLOT_WEIGHT * (len(used) - len(layouts.keys() & used) + len(windows) + len(made))
            + INLINE_BYTE_WEIGHT * recorder.fed_bytes
        )

    def _find_windows(self, arguments: list[Use]) -> dict[int, Window]:
        groups: dict[int, list[int]] = {}
        for position, x in enumerate(arguments):
            groups.setdefault(x.handle, []).append(position)
        windows = {x: Window([arguments[n] for n in group]) for x, group in groups.items()}
        numbers = {handle: number for number, handle in enumerate(windows)}
        self._arguments = [
            _Argument(numbers[x.handle], x.start - windows[x.handle].start) for x in arguments
        ]
        self._layouts = [x.layout for x in arguments]
        # For each window, the argument that shows where it is, with its start in it and item size.
        self._leaders = [group[0] for group in groups.values()]
        self._leaders_starts = [self._arguments[position].start for position in self._leaders]
        self._itemsizes = [arguments[position].layout.dtype.itemsize for position in self._leaders]
        self._followers = [position for group in groups.values() for position in group[1:]]
        return windows

    def _find_outputs(
        self,
        results: Sequence[Tensor],
        uses: list[Use],
        windows: dict[int, Window],
        layouts: dict[int, Layout],
    ) -> list[int]:
        sources = {handle: number for number, handle in enumerate(windows)}
        self._made: list[_Made] = []
        # A captured tensor or a constant is the same in every replay.
        self._outputs: list[_Output | Tensor] = []
        for x, use in zip(results, uses, strict=True):
            start = use.start
            if use.handle in windows:
                start = windows[use.handle].offset_of(use) * x.itemsize
            elif use.handle in layouts and use.handle not in sources:
                sources[use.handle] = len(sources)
                self._made.append(_Made(type(x.buffer), x.buffer.layout, x.buffer.storage_format))
            is_new = use.handle in sources
            self._outputs.append(_Output(sources[use.handle], x.layout, start) if is_new else x)
        return list(sources)[len(windows) :]

    @property
    def is_stale(self) -> bool:
        """Whether a transform has given a captured tensor another buffer since."""
        if self._checked_at is not (latest := Swaps.latest):
            if list(map(_handle_of, self._captured)) != self._handles:
                return True
            self._checked_at = latest
        return False

    def captures(self, handle: int) -> bool:
        return handle in self._captured_set

    def clashes(self, tensors: Sequence[Tensor]) -> set[int]:
        """The handles that it would write to under one name, and also use under another."""
        if not self._written and not self._captured_targets:
            return set()
        handles = list(map(_handle_of, self._buffers(tensors)))
        targets = set(map(handles.__getitem__, self._written))
        shared = (targets & self._captured_set) | (self._captured_targets.keys() & handles)
        if len(set(handles)) < len(handles):
            shared.update(x for x, count in Counter(handles).items() if count > 1 and x in targets)
        return shared

    def accepts(self, tensors: Sequence[Tensor]) -> bool:
        """Whether these lie as the recorded arguments did, and may be replayed on."""
        if len(tensors) != len(self._arguments) or tracing.innermost(tensors) or self.is_stale:
            return False
        layouts = list(map(_layout_of, tensors))
        if layouts != self._layouts and not all(map(_lie_alike, layouts, self._layouts)):
            return False
        buffers, starts = self._buffers(tensors), self._starts(tensors)
        for position in self._followers:
            x, (window, start) = tensors[position], self._arguments[position]
            place = (buffers[window].handle, starts[window] + start)
            if (x.buffer.handle, x.offset * x.itemsize) != place:
                return False
        return (
            {self.context, None}.issuperset(map(_context_of, map(_buffer_of, tensors)))
            and not any(map(mod, starts, self._alignments))
            and all(map(_is_writable, map(buffers.__getitem__, self._written)))
            and not self.clashes(tensors)
        )

    def replay(self, tensors: Sequence[Tensor], numbers: Sequence[Any] = ()) -> list[Tensor]:
        """Queue the recorded calls on these arguments, and return the results."""
        if not can_replay() or not self.accepts(tensors):
            raise ValueError(
                "a program cannot be replayed under a transform, or on tensors that differ from "
                "its arguments in layout, context or shared memory; record another"
            )
        return self.send(tensors, numbers)

    def send(self, tensors: Sequence[Tensor], numbers: Sequence[Any] = ()) -> list[Tensor]:
        """`replay`, for a caller that has compared the layouts and looked for clashes."""
        context, starts = self.context, self._starts(tensors)
        buffers = self._buffers(tensors)
        operands: list[Any] = list(map(_handle_of, buffers))
        weight = self._weight
        if not {int}.issuperset(map(type, operands)):
            if any(type(handle) is recording.Symbol for handle in operands):
                raise recording.escaped()
            weight += INLINE_BYTE_WEIGHT * sum(len(x) for x in operands if type(x) is bytes)
        if any(starts):
            if any(map(mod, starts, self._alignments)):
                raise ValueError("an argument is read as a wider dtype than its offset allows")
            operands = [
                (x, start) if start else x for x, start in zip(operands, starts, strict=True)
            ]
        if self._feeds:
            fed = b"".join([feed(numbers) for feed in self._feeds])
            operands += [fed] * self._has_fed
        handles = []
        for kind, layout, storage_format in self._made:
            handles.append(handle := context.next_number())
            buffers.append(buffer := kind(context, handle, layout))
            buffer.storage_format = storage_format
        context.batcher.queue(
            context.stream_number(),
            None,
            [self._buffer.handle, *operands],
            handles,
            calling_site(2),
            weight,
            self._cost,
        )
        is_long = self._cost and self._cost.work > _WORTH_A_BATCH
        if is_long and not context.transport.ledger.unanswered:  # else the server has work already
            context.batcher.flush()
        for number in self._written:
            buffers[number].version += 1
        for buffer in self._captured_targets.values():
            buffer.version += 1
        starts += [0] * len(handles)
        return [
            x
            if isinstance(x, Tensor)
            else Tensor(
                buffers[x.source], x.layout, (starts[x.source] + x.start) // x.layout.dtype.itemsize
            )
            for x in self._outputs
        ]

    def _starts(self, tensors: Sequence[Tensor]) -> list[int]:
        """Where each window begins in its buffer."""
        offsets = map(_offset_of, map(tensors.__getitem__, self._leaders))
        return list(map(sub, map(mul, offsets, self._itemsizes), self._leaders_starts))

    def _buffers(self, tensors: Sequence[Tensor]) -> list[Buffer]:
        """Each window's."""
        return list(map(_buffer_of, map(tensors.__getitem__, self._leaders)))


def _lie_alike(first: Layout, second: Layout) -> bool:
    return (first.spec, first.strides) == (second.spec, second.strides)


def can_replay() -> bool:
    """False under a transform or while recording, which must see a function's calls one by one."""
    return recording.thread.recorder is None and not recording.thread.transforms


def record(function: Callable[..., Sequence[Tensor]], arguments: Sequence[Tensor]) -> Program:
    """Call `function(*arguments)`, but run none of its calls, and return them as a program.

    Any use of an argument's buffer is a use of the argument, whichever way it is reached.
    Every other tensor from outside is captured.
    """
    if not can_replay() or tracing.innermost(arguments):
        raise ValueError("a function cannot be recorded under a transform; call it instead")
    recorder = GraphRecorder()
    # Equal constants cannot be told apart.
    given = [recorder.stand_ins([x])[0] if type(x.buffer.handle) is bytes else x for x in arguments]
    return recorded(recorder, lambda: function(*given), given)


def recorded(
    recorder: GraphRecorder, call: Callable[[], Sequence[Tensor]], arguments: Sequence[Tensor]
) -> Program:
    try:
        for x in arguments:
            recorder.use(x)
        with recording.recording_to(recorder):
            results = call()
            recorder.write_back()
            tracing.innermost(results)  # which gives plain contents to those that were traced
        return Program(recorder, arguments, results)
    finally:
        recorder.close()
