"""Which step made the contents that each step reads, and who else sees them."""

from bisect import bisect_left
from collections.abc import Collection, Iterable

from opwire.prims.layout import Layout
from opwire_service.engine.memory.buffers import Buffer, Source, View
from opwire_service.engine.planning.plans import Role
from opwire_service.engine.scheduling.steps import Compute, Step, Write


class Node:
    """A step. If it has a role, it leaves one `value`: a new buffer, or a view written to."""

    __slots__ = ("large_so_far", "makers", "position", "role", "step", "uses", "value")

    step: Compute | Write  # for those that have a role
    value: Buffer | View

    def __init__(self, position: int, large_so_far: int, makers: list["Node | None"]) -> None:
        self.position = position
        # How many steps up to this one are not small.
        self.large_so_far = large_so_far
        # For each input, the step that last filled its buffer or wrote to it.
        self.makers = makers
        # Operands of later steps that name its contents. The target of a write is one.
        self.uses = 0
        self.role: Role | None = None


class Dataflow:
    def __init__(self, steps: list[Step], dead: Collection[Buffer]) -> None:
        self.dead = dead
        self.nodes: list[Node] = []
        self._latest: dict[Buffer | None, Node] = {}
        self._last_use: dict[Buffer | None, int] = {}
        self._writes: dict[Buffer | None, list[int]] = {}
        latest, last_use, large = self._latest, self._last_use, 0
        for position, step in enumerate(steps):
            makers = []
            for source in step.inputs:
                buffer = source.buffer
                last_use[buffer] = position
                makers.append(maker := latest.get(buffer))
                if maker is not None:
                    maker.uses += 1
            large += not step.small
            self.nodes.append(node := Node(position, large, makers))
            for value in step.outputs:
                latest[value] = node
            for target in step.targets:
                latest[target.buffer] = node
                self._writes.setdefault(target.buffer, []).append(position)
            if type(step) is Compute and step.planned.role is not None:
                node.step, node.role, node.value = step, step.planned.role, step.outputs[0]
            elif type(step) is Write and len(step.targets) == 1:
                node.step, node.role, node.value = step, Role.WRITE, held(step.targets[0])

    def is_private(self, node: Node) -> bool:
        """Whether its value is overwritten or freed before anything but these steps can see it."""
        buffer = node.value.buffer
        return buffer in self.dead or self._latest[buffer] is not node

    def writes_between(self, node: Node, end: int) -> Iterable[int]:
        """The positions, after the node's and before `end`, of writes to buffers that it names."""
        for source in node.step.inputs:
            if writes := self._writes.get(source.buffer):
                yield from writes[bisect_left(writes, node.position + 1) : bisect_left(writes, end)]

    def bytes_freed_by(self, node: Node) -> int:
        return sum(
            buffer.layout.nbytes
            for buffer in {source.buffer for source in node.step.inputs}
            if buffer and buffer in self.dead and self._last_use[buffer] == node.position
        )


def held(source: Source) -> Buffer | View:
    """A source that is known to be no constant."""
    assert isinstance(source, Buffer | View)
    return source


def offset_of(source: Buffer | View) -> int:
    return source.offset if isinstance(source, View) else 0


def lie_alike(first: Layout, second: Layout) -> bool:
    """Whether their elements, counted in row-major order, fall on the same memory."""
    if first is second:
        return True
    if first.dtype is not second.dtype or first.size != second.size:
        return False
    if first.contiguous and second.contiguous:
        return True
    return first.shape == second.shape and all(
        extent == 1 or one == other
        for extent, one, other in zip(first.shape, first.strides, second.strides, strict=True)
    )


def coincide(first: Source, second: Source) -> bool:
    """Whether two views of one buffer are the same but for a reshape."""
    if first is second:
        return True
    one, other = held(first), held(second)
    return offset_of(one) == offset_of(other) and lie_alike(one.layout, other.layout)
