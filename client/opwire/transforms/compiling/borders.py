"""Gives a convolution the zeros that a program put round its input, as its own padding."""

from collections import Counter
from typing import NamedTuple

from opwire import prims
from opwire.array_api.dispatch import prepare
from opwire.prims.window import Padding
from opwire.transforms.compiling.graph import Node, Use
from opwire.transforms.compiling.patterns import is_same, result_of


class _Bordered(NamedTuple):
    """`whole` is `inner` with zeros before and after each spatial axis."""

    whole: Use
    inner: Use
    padding: Padding


def _is_zeros(x: Use) -> bool:
    return type(x.handle) is bytes and not any(x.handle)


def _added(first: Padding, second: Padding) -> Padding:
    return tuple((a + c, b + d) for (a, b), (c, d) in zip(first, second, strict=True))


def _border_round(part: Use, whole: Use) -> Padding | None:
    """What `whole` has beyond `part`, if that is a slice of its spatial axes."""
    inner, outer = part.layout, whole.layout
    is_alike = inner.dtype is outer.dtype and inner.strides == outer.strides
    if not is_alike or inner.shape[:2] != outer.shape[:2]:
        return None
    pairs, left = {}, part.offset
    for axis in sorted(range(2, outer.ndim), key=lambda axis: -outer.strides[axis]):
        before, left = divmod(left, outer.strides[axis]) if outer.shape[axis] > 1 else (0, left)
        pairs[axis] = before, outer.shape[axis] - inner.shape[axis] - before
    fits = not left and all(after >= 0 for _, after in pairs.values())
    return tuple(pairs[axis] for axis in sorted(pairs)) if fits else None


class _Borders:
    """Follows a program's calls, and knows which buffers hold another inside zeros."""

    def __init__(self) -> None:
        self._writes: Counter[object] = Counter()
        self._blanks: dict[object, Use] = {}
        # With the number of writes that each of the two had had.
        self._known: dict[object, tuple[_Bordered, tuple[int, int]]] = {}

    def of(self, x: Use) -> _Bordered | None:
        if x.handle not in self._known:
            return None
        found, writes = self._known[x.handle]
        return found if is_same(x, found.whole) and writes == self._writes_to(found) else None

    def follow(self, node: Node) -> None:
        if node.primitive.writes:
            self._follow_write(node)
        elif node.primitive is prims.concat:
            self._follow_concat(node)
        elif node.primitive is prims.copy and _is_zeros(node.inputs[0]):
            self._blanks[node.outputs[0]] = result_of(node)

    def _follow_write(self, node: Node) -> None:
        self._writes.update(x.handle for x in node.targets)
        target, source, *others = node.inputs
        whole = self._blanks.get(target.handle)
        if not whole or others or self._writes[target.handle] > 1 or source.handle == target.handle:
            return
        is_whole_copy = source.layout.spec == target.layout.spec and source.layout.size
        if is_whole_copy and (padding := _border_round(target, whole)):
            self._note(whole, source, padding)

    def _follow_concat(self, node: Node) -> None:
        axis, whole = node.attrs["axis"], result_of(node)
        places = [at for at, x in enumerate(node.inputs) if not _is_zeros(x)]
        if axis >= 2 and len(places) == 1:
            (at,), extents = places, [x.layout.shape[axis] for x in node.inputs]
            padding = [(0, 0)] * (whole.layout.ndim - 2)
            padding[axis - 2] = sum(extents[:at]), sum(extents[at + 1 :])
            self._note(whole, node.inputs[at], tuple(padding))

    def _note(self, whole: Use, inner: Use, padding: Padding) -> None:
        if within := self.of(inner):
            inner, padding = within.inner, _added(padding, within.padding)
        found = _Bordered(whole, inner, padding)
        self._known[whole.handle] = found, self._writes_to(found)

    def _writes_to(self, x: _Bordered) -> tuple[int, int]:
        return self._writes[x.whole.handle], self._writes[x.inner.handle]


def _folded(conv: Node, image: _Bordered) -> Node:
    padding, inputs = _added(conv.attrs["padding"], image.padding), [image.inner, *conv.inputs[1:]]
    axes = zip(padding, inputs[1].layout.shape[2:], conv.attrs["dilation"], strict=True)
    # The kernels are quick only with borders that every window reaches past.
    if not image.inner.layout.size or any(max(pair) > (n - 1) * gap for pair, n, gap in axes):
        return conv
    attrs = {**conv.attrs, "padding": padding}
    call = prepare(prims.conv, *[x.layout for x in inputs], order=conv.prepared.call.order, **attrs)
    return conv._replace(prepared=call, inputs=inputs)


def with_padding_folded(nodes: list[Node]) -> list[Node]:
    """The calls that made the padded images are left in."""
    borders, found = _Borders(), []
    for node in nodes:
        image = node.primitive is prims.conv and borders.of(node.inputs[0])
        found.append(_folded(node, image) if image else node)
        borders.follow(node)
    return found
