"""Lays the results that pass between convolutions out with their channels last."""

import math
from collections import defaultdict
from collections.abc import Collection

from opwire import prims
from opwire.array_api.dispatch import prepare
from opwire.prims.core import Primitive
from opwire.prims.layout import Layout, Shape, dense, strided
from opwire.transforms.compiling.graph import Node, Use


def with_channels_last(nodes: list[Node], results: Collection[int]) -> list[Node]:
    """The same calls. A group of results that should lie alike changes whole, or not at all."""
    images = {
        node.outputs[0]: node.prepared.outputs[0]
        for node in nodes
        if node.outputs
        and node.outputs[0] not in results
        and (
            (primitive := node.prepared.call.primitive) is prims.conv
            or primitive.memory_format == "same"
        )
        and node.prepared.outputs[0].contiguous
        and _is_image(node.prepared.outputs[0])
    }
    seeds = [x.outputs[0] for x in nodes if x.prepared.call.primitive is prims.conv]
    if not seeds:
        return nodes
    neighbours: dict[object, list[object]] = defaultdict(list)
    fixed: list[object] = []
    for node in nodes:
        primitive = node.prepared.call.primitive
        for position, x in enumerate(node.inputs):
            if x.handle in images and not _takes_either(primitive, position, x, images[x.handle]):
                fixed.append(x.handle)
        if primitive.memory_format == "same":
            made = map(Use, node.outputs, [0], node.prepared.outputs)
            group = [x.handle for x in (*node.inputs, *made) if _is_image(x.layout)]
            fixed += [handle for handle in group if handle not in images]
            for handle in group[1:]:
                neighbours[handle].append(group[0])
                neighbours[group[0]].append(handle)
    chosen = _reached(seeds, neighbours) - _reached(fixed, neighbours)
    changed = {handle: layout for handle, layout in images.items() if handle in chosen}
    return [_relaid(node, changed) for node in nodes]


def _takes_either(primitive: Primitive, position: int, x: Use, image: Layout) -> bool:
    if primitive.memory_format == "same":
        return x.layout is image and not x.offset
    return primitive.memory_format == "any" and not position and _moved(x, image) is not None


def _order(image: Layout) -> Shape:
    return (0, *range(2, image.ndim), 1)


def _is_image(x: Layout) -> bool:
    """Whether it has channels and pixels, so that their order matters."""
    real = [extent if stride else 1 for extent, stride in zip(x.shape, x.strides, strict=True)]
    return x.ndim >= 4 and x.size > 0 and real[1] > 1 and math.prod(real[2:]) > 1


def _reached(starts: Collection[object], neighbours: dict[object, list[object]]) -> set[object]:
    reached, waiting = set(), list(starts)
    while waiting:
        if (handle := waiting.pop()) not in reached:
            reached.add(handle)
            waiting += neighbours.get(handle, ())
    return reached


def _moved(use: Use, image: Layout) -> Use | None:
    """The same elements once the image's channels are last, if strides can still name them."""
    layout, channels, pixels = use.layout, image.shape[1], math.prod(image.shape[2:])
    if use.offset or layout.dtype is not image.dtype or min(layout.strides, default=0) < 0:
        return None
    if layout is image:
        return use._replace(layout=dense(*image.spec, _order(image)))
    strides, last_channel, last_pixel = [], 0, 0
    for extent, stride in zip(layout.shape, layout.strides, strict=True):
        sample, within = divmod(stride, channels * pixels)
        channel, pixel = divmod(within, pixels)
        strides.append((sample * pixels + pixel) * channels + channel)
        last_channel += channel * (extent - 1)
        last_pixel += pixel * (extent - 1)
    if last_channel >= channels or last_pixel >= pixels:
        return None
    return use._replace(layout=strided(layout.dtype, layout.shape, tuple(strides)))


def _relaid(node: Node, changed: dict[int, Layout]) -> Node:
    call = node.prepared.call
    inputs = [(x.handle in changed and _moved(x, changed[x.handle])) or x for x in node.inputs]
    order: Shape | None = call.order
    if node.outputs and node.outputs[0] in changed:
        order = _order(call.outputs[0])
    if inputs == node.inputs and order == call.order:
        return node
    prepared = prepare(call.primitive, *[x.layout for x in inputs], order=order, **call.attrs)
    return node._replace(prepared=prepared, inputs=inputs)
