"""Drops the calls that a program can do without, and fuses the layers that it writes out."""

from collections.abc import Collection, Hashable

from opwire import prims
from opwire.runtime.context import Context
from opwire.transforms.compiling.fusing import patterns_for
from opwire.transforms.compiling.graph import Node, Use
from opwire.transforms.compiling.patterns import rewritten


def simplified(
    nodes: list[Node], results: list[Use], outside: Collection[int], context: Context
) -> tuple[list[Node], list[Use]]:
    """The calls that remain, and where the results then lie. Writes to `outside` all stay."""
    merger = _Merger(nodes, results)
    merged = [kept for position, node in enumerate(nodes) if (kept := merger.take(position, node))]
    results = list(map(merger.renamed, results))
    live = {*outside, *(x.handle for x in results)}
    fused = rewritten(_needed(merged, {*live}), live, patterns_for(context), context.next_number)
    return _needed(fused, live), results


class _Merger:
    """Lets a value that is already there stand for a copy of it, or for a repeated call."""

    def __init__(self, nodes: list[Node], results: list[Use]) -> None:
        self._last_write = {
            x.handle: position for position, node in enumerate(nodes) for x in node.targets
        }
        self._results = {x.handle for x in results}
        made = {
            handle: layout.dtype
            for node in nodes
            for handle, layout in zip(node.outputs, node.prepared.outputs, strict=True)
        }
        # Read as another dtype, for which the place of a stand-in may not be aligned.
        self._reinterpreted = {
            x.handle
            for uses in (results, *(node.inputs for node in nodes))
            for x in uses
            if made.get(x.handle) is not x.layout.dtype
        }
        self._sizes: dict[int, int] = {}
        self._latest_write: dict[int, int] = {}
        self._aliases: dict[int, Use] = {}
        self._calls: dict[Hashable, list[Use]] = {}

    def renamed(self, use: Use) -> Use:
        if (alias := self._aliases.get(use.handle)) is None:
            return use
        return Use(alias.handle, use.offset + alias.start // use.layout.dtype.itemsize, use.layout)

    def take(self, position: int, node: Node) -> Node | None:
        node = node._replace(inputs=list(map(self.renamed, node.inputs)))
        if node.prepared.call.primitive.writes:
            self._latest_write.update((x.handle, position) for x in node.targets)
            return node
        prepared, inputs = node.prepared, node.inputs
        made = [Use(x, 0, layout) for x, layout in zip(node.outputs, prepared.outputs, strict=True)]
        key = (bytes(prepared.signature), *[(x, self._latest_write.get(x.handle)) for x in inputs])
        is_copy = prepared.call.primitive in (prims.copy, prims.frozen)
        if is_copy and self._can_stand_for(inputs[0], made[0], position):
            same = inputs
        else:
            same = self._calls.get(key, [])
            if not same or not all(map(self._can_stand_for, same, made, [-1] * len(made))):
                self._calls[key] = made
                self._sizes.update((x.handle, x.layout.nbytes) for x in made)
                return node
        for old, new in zip(same, made, strict=True):
            self._aliases[new.handle] = old
            if new.handle in self._results:
                self._results.add(old.handle)
        return None

    def _can_stand_for(self, old: Use, new: Use, equal_from: int) -> bool:
        if (
            old.layout is not new.layout
            or new.handle in self._reinterpreted
            or new.handle in self._last_write
            or self._last_write.get(old.handle, -1) > equal_from
        ):
            return False
        # A result has a buffer of its own, with nothing else in it.
        return new.handle not in self._results or (
            old.handle not in self._results and self._sizes.get(old.handle) == new.layout.nbytes
        )


def _needed(nodes: list[Node], live: set[int]) -> list[Node]:
    kept = []
    for node in reversed(nodes):
        if not live.isdisjoint(node.outputs or [x.handle for x in node.targets]):
            live.update(x.handle for x in node.inputs)
            kept.append(node)
    return kept[::-1]
