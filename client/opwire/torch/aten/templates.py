"""The instructions that one call of a kernel queues, with blanks for its tensors' handles."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.utils._pytree import tree_map_only

from opwire.array_api.recording import recording_to
from opwire.prims.layout import Layout
from opwire.runtime.backlog import Cost
from opwire.runtime.batcher import INLINE_BYTE_WEIGHT
from opwire.runtime.buffers import Buffer
from opwire.runtime.context import Context
from opwire.runtime.sites import calling_site
from opwire.torch.aten.table import Function
from opwire.torch.tensors import Geometry, geometry_of, settled, tensor_of
from opwire.transforms.compiling.graph import Node
from opwire.transforms.compiling.recorder import GraphRecorder

_MOST_STEPS = 128
_MOST_CONSTANT_BYTES = 4096

# Makes one result, given the call's tensors and the buffer in each slot.
_Maker: TypeAlias = Callable[[Sequence[torch.Tensor], Sequence[Any]], Any]


class UnrepeatableError(Exception):
    """The call does something besides queueing instructions and returning their results."""


class _Step(NamedTuple):
    signature: bytes
    # From what is in all the slots to the step's operands.
    pick: Callable[[list[Any]], Sequence[Any]]
    # The operands' offsets, unless all are 0.
    offsets: Sequence[int]
    outputs: tuple[Layout, ...]
    weight: int
    cost: Cost | None
    # The slots of the intermediate results that no later step needs.
    dying: list[int]


class Template:
    """Its slots hold the call's tensors, then its constants, then the output of each step.

    It is recorded on stand-ins that have no values, so making one queues and changes nothing.
    """

    def __init__(self, function: Function, args: Any, kwargs: Any, context: Context) -> None:
        recorder = GraphRecorder()
        stand_ins: list[torch.Tensor] = []

        def stand_in(x: torch.Tensor) -> torch.Tensor:
            real = _buffer_of(x)
            buffer = real and Buffer(context, recorder.symbol(), real.layout)
            stand_ins.append(tensor_of(buffer, geometry_of(x)))
            return stand_ins[-1]

        try:
            recorder.enter(context)
            args, kwargs = tree_map_only(torch.Tensor, stand_in, (args, kwargs))
            buffers, geometries = list(map(_buffer_of, stand_ins)), [*map(geometry_of, stand_ins)]
            with recording_to(recorder):
                results = function(*args, **kwargs)
            if recorder.feeds or recorder.outside or geometries != [*map(geometry_of, stand_ins)]:
                raise UnrepeatableError
            self._lay_out(recorder.nodes, stand_ins, buffers, results)
        finally:
            recorder.close()

    def replay(
        self, context: Context, tensors: Sequence[torch.Tensor], slots: list[Any], held: list[Any]
    ) -> Any:
        """`slots` has the tensors' buffers, and `held` their handles. Both are used up."""
        batcher, stream, site = context.batcher, context.stream_number(), calling_site(3)
        if self._constants:
            slots += self._constants
            held += self._constants
        for signature, pick, offsets, layouts, weight, cost, dying in self._steps:
            inputs = pick(held)
            if offsets:
                inputs = [(x, n) if n else x for x, n in zip(inputs, offsets, strict=True)]
            outputs = []
            for layout in layouts:
                outputs.append(handle := context.next_number())
                slots.append(Buffer(context, handle, layout))
            batcher.queue(stream, signature, inputs, outputs, site, weight, cost)
            held += outputs
            if dying:
                for slot in dying:
                    slots[slot] = None
        return self._make_result(tensors, slots)

    def write(
        self, context: Context, tensors: Sequence[torch.Tensor], slots: list[Any], held: list[Any]
    ) -> Any:
        """`replay`, for a call that changes a tensor. NotImplemented if this one has to be run."""
        target = self.target
        assert target is not None
        buffer = slots[target]
        if held.count(held[target]) > 1 or not (buffer is None or buffer.writable):
            return NotImplemented
        with context.batcher.write_lock:
            result = self.replay(context, tensors, slots, held)
            if buffer is not None:
                buffer.version += 1
                return result
        adopted = slots[self._adopted]
        # Another thread may have given the storage a buffer meanwhile.
        is_first = settled(tensors[target].untyped_storage(), adopted) is adopted
        return result if is_first else NotImplemented

    def _lay_out(
        self, nodes: list[Node], tensors: list[torch.Tensor], buffers: list[Any], results: Any
    ) -> None:
        uses = [use for node in nodes for use in node.inputs]
        self._constants = list({x.handle: None for x in uses if type(x.handle) is bytes})
        is_small = sum(map(len, self._constants)) <= _MOST_CONSTANT_BYTES
        if not (0 < len(nodes) <= _MOST_STEPS and is_small):
            raise UnrepeatableError
        made = [handle for node in nodes for handle in node.outputs]
        names = [*(x and x.handle for x in buffers), *self._constants, *made]
        slot_of = {name: slot for slot, name in enumerate(names)}
        unclaimed = set(made)

        def claim(x: torch.Tensor) -> int:
            """The slot of a new buffer, which only one storage may have."""
            buffer = _buffer_of(x)
            if type(buffer) is not Buffer or buffer.handle not in unclaimed:
                raise UnrepeatableError
            unclaimed.remove(buffer.handle)
            return slot_of[buffer.handle]

        targets = {slot_of[x.handle] for node in nodes for x in node.targets}
        targets = {slot for slot in targets if slot < len(tensors)}
        for slot, (x, buffer) in enumerate(zip(tensors, buffers, strict=True)):
            if _buffer_of(x) is not buffer:
                if buffer is not None or targets:
                    raise UnrepeatableError
                self._adopted, targets = claim(x), {slot}
        # The slot of the tensor that it writes to, or whose storage it gives its first buffer.
        self.target = targets.pop() if targets else None
        if targets and self.target is not None:
            raise UnrepeatableError
        self._make_result = _maker(results, tensors, claim)
        self._steps = [_step(node, slot_of) for node in nodes]
        for step, node in reversed(list(zip(self._steps, nodes, strict=True))):
            dying = unclaimed.intersection([*node.outputs, *(x.handle for x in node.inputs)])
            step.dying.extend(slot_of[handle] for handle in dying)
            unclaimed -= dying


def _buffer_of(x: torch.Tensor) -> Any:
    return x.untyped_storage().opwire_buffer  # type: ignore[attr-defined]


def _step(node: Node, slot_of: dict[Any, int]) -> _Step:
    _, signature, outputs, weight, cost = node.prepared
    slots, offsets = [slot_of[x.handle] for x in node.inputs], [x.offset for x in node.inputs]
    # With a single index, `itemgetter` would not return a sequence.
    start = min(slots, default=0)
    pick = itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(start, start + len(slots)))
    weight += INLINE_BYTE_WEIGHT * sum(
        len(x.handle) for x in node.inputs if type(x.handle) is bytes
    )
    return _Step(signature, pick, offsets if any(offsets) else (), outputs, weight, cost, [])


def _maker(result: Any, given: list[torch.Tensor], claim: Callable[[torch.Tensor], int]) -> _Maker:
    if result is None:
        return lambda *_: None
    if (kind := type(result)) in (tuple, list):
        parts = [_maker(x, given, claim) for x in result]
        return lambda tensors, slots: kind([make(tensors, slots) for make in parts])
    for place, x in enumerate(given):
        if x is result:
            return lambda tensors, _: tensors[place]
    if kind is not torch.Tensor or result.is_cpu or result.is_conj() or result.is_neg():
        raise UnrepeatableError
    slot: int = claim(result)
    geometry: Geometry = geometry_of(result)
    return lambda _, slots: tensor_of(slots[slot], geometry)
