"""Finds patterns of calls in a program, and replaces each with one call."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opwire.array_api.dispatch import prepare
from opwire.prims.core import Primitive
from opwire.prims.dtypes import DType
from opwire.prims.layout import dense
from opwire.transforms.compiling.graph import Node, Use


class Match(NamedTuple):
    """A call that gives the result of a pattern's last call."""

    primitive: Primitive
    inputs: list[Use]
    attrs: dict[str, Any]
    # The pattern's other calls, which then have to be needless.
    replaced: list[Node]
    # Calls that it also reads past, but that others may still need.
    bypassed: Sequence[Node] = ()


def is_same(first: Use, second: Use) -> bool:
    """Whether they are the same view. The stride of an axis with one element means nothing."""
    a, b = first.layout, second.layout
    return (first.handle, first.offset, a.spec) == (second.handle, second.offset, b.spec) and all(
        extent == 1 or s == t for extent, s, t in zip(a.shape, a.strides, b.strides, strict=True)
    )


def result_of(node: Node) -> Use:
    return Use(node.outputs[0], 0, node.prepared.outputs[0])


def number_in(use: Use) -> float | None:
    """The value of a constant that has one element."""
    if type(use.handle) is not bytes or use.layout.size != 1:
        return None
    return float(np.frombuffer(use.handle, use.layout.dtype, 1, use.start)[0])


def constant(value: float, dtype: DType) -> Use:
    return Use(np.array(value, dtype).tobytes(), 0, dense(dtype, ()))


def either_way(node: Node) -> list[list[Use]]:
    """The operands of a commutative call, in both orders."""
    return [node.inputs, node.inputs[::-1]]


class Dataflow:
    """Which call makes each buffer, and which calls read and write it."""

    def __init__(self, nodes: list[Node], results: Collection[int]) -> None:
        self._nodes = nodes
        self._made_at = {x: position for position, node in enumerate(nodes) for x in node.outputs}
        self._read_at: dict[object, set[int]] = defaultdict(set, {x: {len(nodes)} for x in results})
        self._written_at: dict[object, list[int]] = defaultdict(list)
        for position, node in enumerate(nodes):
            for x in node.inputs:
                self._read_at[x.handle].add(position)
            for x in node.targets:
                self._written_at[x.handle].append(position)

    def origin(self, use: Use, *primitives: Primitive) -> Node | None:
        """The call of one of these that made the buffer, if nothing ever writes to it."""
        if use.handle not in self._made_at or self._written_at[use.handle]:
            return None
        node = self._nodes[self._made_at[use.handle]]
        return node if node.primitive in primitives else None

    def maker(self, use: Use, *primitives: Primitive) -> Node | None:
        """Its `origin`, if this is the very view that the call returned."""
        node = self.origin(use, *primitives)
        return node if node and is_same(use, result_of(node)) else None

    def allows(self, match: Match, position: int) -> bool:
        """Whether the match may run in the place of the call at `position`."""
        replaced = {self._made_at[node.outputs[0]] for node in match.replaced}
        first = min([position, *replaced, *(self._made_at[x.outputs[0]] for x in match.bypassed)])
        inside = {position, *replaced}
        return all(self._read_at[x.outputs[0]] <= inside for x in match.replaced) and not any(
            first < at < position for x in match.inputs for at in self._written_at[x.handle]
        )


# Given the last call of a pattern, it yields its matches, the best first.
Pattern: TypeAlias = Callable[[Dataflow, Node], Iterator[Match]]


def rewritten(
    nodes: list[Node],
    results: Collection[int],
    patterns: dict[Primitive, Pattern],
    new_handle: Callable[[], int],
) -> list[Node]:
    """`patterns` are listed by their last call. The calls that they replace are left in."""
    flow, found = Dataflow(nodes, results), list(nodes)
    replaced: set[int] = set()
    # From the end, so that a long pattern comes before a shorter one inside it.
    for position, node in reversed(list(enumerate(nodes))):
        if node.primitive not in patterns or node.outputs[0] in replaced:
            continue
        matches = patterns[node.primitive](flow, node)
        if match := next((x for x in matches if flow.allows(x, position)), None):
            layouts = [x.layout for x in match.inputs]
            call = prepare(match.primitive, *layouts, order=node.prepared.call.order, **match.attrs)
            outputs = [*node.outputs, *(new_handle() for _ in call.outputs[len(node.outputs) :])]
            found[position] = Node(call, match.inputs, outputs, node.site)
            replaced.update(x.outputs[0] for x in match.replaced)
    return found
