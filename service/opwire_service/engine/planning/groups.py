"""Gathers the steps that can run as one, and has the device plan them.

A group grows backwards from its root, and runs in the root's place. Every value but the root's is
seen only inside it. So each member has the root's elements, in the same row-major order.
"""

from heapq import heappop, heappush

from opwire.prims.layout import Layout
from opwire_kernels.fusion import FusedOp, Fusion, Stage
from opwire_service.engine.memory.buffers import Constant, Source, View
from opwire_service.engine.planning.dataflow import (
    Dataflow,
    Node,
    coincide,
    held,
    lie_alike,
    offset_of,
)
from opwire_service.engine.planning.plans import Plans, Role
from opwire_service.engine.scheduling.steps import Compute, ComputeInto, Fused

# Half of it, the next size tried, leaves room for an operand for each op in 32 arrays.
_MOST_MEMBERS = 60


def fuse(root: Node, flow: Dataflow, plans: Plans) -> tuple[Fused, list[Node]] | None:
    """The step for the largest group that the device takes, and that group's members."""
    most, with_producer, frame = _MOST_MEMBERS, True, _frame(root)
    while len(members := _grow(root, flow, most, with_producer)) > 1:
        if step := _Assembly(members).step(plans):
            return step, members
        if producer := next((node for node in members if node.role is Role.PRODUCER), None):
            # The ops are better off with the product, and a plain copy with the target's gaps.
            has_gaps = root.role is Role.WRITE and not lie_alike(producer.value.layout, frame)
            if has_gaps and (rest := fuse(members[-2], flow, plans)) and producer in rest[1]:
                break
            with_producer = False
        elif root.role is Role.REDUCTION:
            break
        else:
            most = (len(members) + 1) // 2
    return None


def _frame(root: Node) -> Layout:
    """How the last op's value lies."""
    return root.step.planned.call.inputs[0] if root.role is Role.REDUCTION else root.value.layout


def _grow(root: Node, flow: Dataflow, most: int, with_producer: bool) -> list[Node]:
    """The members, in the order of their steps."""
    frame = _frame(root)
    members: dict[int, Node] = {}
    uses_inside: dict[Node, int] = {}
    read: set[Node] = set()
    # The latest first, so that all of a candidate's users have been settled.
    candidates = [-root.position]
    large = 0
    while candidates and len(members) < most:
        node = flow.nodes[-heappop(candidates)]
        if node is not root and not (
            uses_inside[node] == node.uses
            and node in read
            and flow.is_private(node)
            and (_fits(node, frame) if node.role is not Role.PRODUCER else with_producer)
            and all(position in members for position in flow.writes_between(node, root.position))
            # Waiting for other work must not keep more alive than its own value would be.
            and (
                root.large_so_far - node.large_so_far == large
                or flow.bytes_freed_by(node) <= node.value.layout.nbytes
            )
        ):
            continue
        members[node.position] = node
        large += not node.step.small
        if node.role is Role.PRODUCER:
            with_producer = False
            continue
        for number, maker in enumerate(node.makers):
            if maker is None or maker.role is None or maker.role is Role.REDUCTION:
                continue
            # A smaller value would be worked out again for each element that it is spread over.
            if maker.value.layout.size == frame.size and coincide(
                node.step.inputs[number], maker.value
            ):
                if maker not in uses_inside:
                    heappush(candidates, -maker.position)
                uses_inside[maker] = uses_inside.get(maker, 0) + 1
                if number or node.role is not Role.WRITE:
                    read.add(maker)
    return list(members.values())[::-1]


def _fits(node: Node, frame: Layout) -> bool:
    """Whether its operands can be seen under the frame's shape."""
    shape, step = node.value.layout.shape, node.step
    return shape == frame.shape or all(
        layout.shape == ()
        or (source.buffer is not None and layout.broadcast(shape).reshaped(frame.shape))
        for source, layout in zip(step.inputs, step.planned.call.inputs, strict=True)
    )


class _Assembly:
    """A group's fusion and operands. Until the inputs are counted, op k is numbered ~k."""

    def __init__(self, members: list[Node]) -> None:
        self._members = members
        self._frame = _frame(members[-1])
        self._producer = next((node for node in members if node.role is Role.PRODUCER), None)
        self._numbers: dict[object, int] = {self._producer: 0} if self._producer else {}
        self._layouts = [self._frame] if self._producer else []
        self._sources: list[Source] = []
        self._ops: list[tuple[Node, list[int]]] = []
        for node in members:
            if node.role is Role.WRITE:
                self._numbers[node] = self._operand(node, 1)
            elif node.role is Role.OP:
                self._numbers[node] = ~len(self._ops)
                self._ops.append((node, [self._operand(node, k) for k in range(len(node.makers))]))

    def _operand(self, node: Node, position: int) -> int:
        maker = node.makers[position]
        if maker is not None and maker in self._numbers:
            return self._numbers[maker]
        source, layout = node.step.inputs[position], node.step.planned.call.inputs[position]
        shape = node.value.layout.shape
        if shape != self._frame.shape and layout.shape:
            reshaped = layout.broadcast(shape).reshaped(self._frame.shape)
            assert reshaped is not None
            assert source.buffer is not None
            source, layout = View(source.buffer, reshaped, offset_of(held(source))), reshaped
        key = (
            source
            if isinstance(source, Constant)
            else (source.buffer, layout, offset_of(held(source)))
        )
        if key not in self._numbers:
            self._numbers[key] = len(self._layouts)
            self._layouts.append(layout)
            self._sources.append(source)
        return self._numbers[key]

    def step(self, plans: Plans) -> Fused | None:
        producer, root = self._producer, self._members[-1]
        if not self._ops or (producer and not lie_alike(producer.value.layout, self._frame)):
            return None
        inputs = [*producer.step.inputs, *self._sources] if producer else self._sources
        target = root.value.buffer
        is_new = any(target in node.step.outputs for node in self._members)
        if not is_new and not self._can_write_directly(inputs):
            return None
        parts = [node.step for node in self._members]
        planned = plans.fused(self._fusion(), [part.planned for part in parts])
        if planned.plan is None:
            return None
        whole = Compute(planned, inputs, [target], (producer or root).step.site)
        return Fused(whole if is_new else ComputeInto(whole, [root.value]), parts)

    def _can_write_directly(self, inputs: list[Source]) -> bool:
        """Ops may read the very element that they write, but a producer writes its sums first."""
        target = self._members[-1].value
        shared = [source for source in inputs if source.buffer is target.buffer]
        if self._producer:
            return not shared and not offset_of(target)
        return all(coincide(source, target) for source in shared)

    def _fusion(self) -> Fusion:
        count, ops = len(self._layouts), []
        for node, operands in self._ops:
            call = node.step.planned.call
            numbers = tuple([k if k >= 0 else count + ~k for k in operands])
            ops.append(
                FusedOp(call.primitive, numbers, call.outputs[0].dtype, (*call.attrs.items(),))
            )
        root = self._members[-1]
        producer = _stage(self._producer) if self._producer else None
        reduction = _stage(root) if root.role is Role.REDUCTION else None
        return Fusion(tuple(self._layouts), tuple(ops), self._frame, producer, reduction)


def _stage(node: Node) -> Stage:
    call = node.step.planned.call
    return Stage(call.primitive, call.inputs, call.outputs[0], (*call.attrs.items(),))
