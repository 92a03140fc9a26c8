"""The layers that programs write out as several calls, and that one primitive does faster.

The engine fuses elementwise chains, such as gates, by itself.
"""

from collections.abc import Iterator

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire.prims.layout import strided
from opwire.runtime.context import Context
from opwire.transforms.compiling.graph import Node, Use
from opwire.transforms.compiling.patterns import (
    Dataflow,
    Match,
    Pattern,
    constant,
    either_way,
    is_same,
    number_in,
    result_of,
)


def _divisions_by_root(flow: Dataflow, node: Node) -> Iterator[tuple[Use, Use, list[Node]]]:
    """Each reading of a call as x / sqrt(y): x, y, and the calls that take the root."""
    if node.primitive is prims.divide:
        if root := flow.maker(node.inputs[1], prims.sqrt):
            yield node.inputs[0], root.inputs[0], [root]
        return
    for x, factor in either_way(node):
        if root := flow.maker(factor, prims.rsqrt):
            yield x, root.inputs[0], [root]


def _is_square(node: Node, x: Use) -> bool:
    if node.primitive is prims.pow:
        return is_same(node.inputs[0], x) and number_in(node.inputs[1]) == 2
    return all(is_same(each, x) for each in node.inputs)


def _normalization(x: Use, attrs: dict[str, object], replaced: list[Node]) -> Match:
    wide = dtypes.accumulator(x.layout.dtype)
    # Adding minus zero changes nothing, not even the sign of a zero.
    return Match(prims.normalize, [x, constant(1, wide), constant(-0.0, wide)], attrs, replaced)


def _norm(flow: Dataflow, node: Node) -> Iterator[Match]:
    """x / sqrt(mean(x²) + eps), in float32 or float64. x may have had its mean taken off."""
    for x, radicand, roots in _divisions_by_root(flow, node):
        is_wide = x.layout.dtype in dtypes.FLOATING - dtypes.HALF
        total = flow.maker(radicand, prims.add)
        if not total or not is_wide or x.layout.spec != result_of(node).layout.spec:
            continue
        for variance, addend in either_way(total):
            mean, eps = flow.maker(variance, prims.reduce_mean), number_in(addend)
            square = mean and flow.maker(mean.inputs[0], prims.square, prims.multiply, prims.pow)
            if not mean or not square or eps is None or not _is_square(square, x):
                continue
            # Along other axes it may lie between convolutions, whose channels are better left last.
            if x.layout.ndim - 1 not in mean.attrs["axes"]:
                continue
            attrs, replaced = {**mean.attrs, "eps": eps}, [*roots, total, mean, square]
            if centred := flow.maker(x, prims.subtract):
                whole, middle = centred.inputs[0], flow.maker(centred.inputs[1], prims.reduce_mean)
                if middle and middle.attrs == mean.attrs and is_same(middle.inputs[0], whole):
                    yield _normalization(
                        whole, attrs | {"center": True}, [*replaced, centred, middle]
                    )
            yield _normalization(x, attrs | {"center": False}, replaced)


def _norm_between_casts(flow: Dataflow, node: Node) -> Iterator[Match]:
    """A norm of 16-bit floats that is worked out in float32."""
    narrow, last = result_of(node).layout, flow.maker(node.inputs[0], prims.multiply, prims.divide)
    if not last or narrow.dtype not in dtypes.HALF or node.inputs[0].layout.dtype != dtypes.float32:
        return
    for match in _norm(flow, last):
        widening = flow.maker(match.inputs[0], prims.cast)
        if widening and widening.inputs[0].layout.spec == narrow.spec:
            found = _normalization(widening.inputs[0], match.attrs, [last, *match.replaced])
            yield found._replace(bypassed=[widening])


def _members_of_pairs(x: Use, *, interleaved: bool) -> list[Use]:
    """The first of each pair along the last axis, and the second."""
    (*outer, length), (*strides, step) = x.layout.shape, x.layout.strides
    layout = strided(x.layout.dtype, (*outer, length // 2), (*strides, step * (1 + interleaved)))
    return [Use(x.handle, x.offset + at * step, layout) for at in (0, interleaved or length // 2)]


def _turning(flow: Dataflow, turned: Use, x: Use) -> tuple[bool, list[Node]] | None:
    """If each pair (a, b) of x is (-b, a) in `turned`: whether they interleave, and the calls."""
    joining = flow.origin(turned, prims.concat)
    if not joining or len(joining.inputs) != 2 or turned.layout.shape != x.layout.shape:
        return None
    made, parts = result_of(joining), joining.inputs
    interleaved = made.layout.ndim == x.layout.ndim + 1
    if joining.attrs["axis"] != made.layout.ndim - 1 or made.layout.size != x.layout.size:
        return None
    if interleaved:  # stacked along a new last axis, which is then flattened away
        flat = made.layout.reshaped(x.layout.shape)
        if flat is None or any(part.layout.shape[-1] != 1 for part in parts):
            return None
        made = made._replace(layout=flat)
        parts = [_without_axis(part, x.layout.ndim) for part in parts]
    first, second = _members_of_pairs(x, interleaved=interleaved)
    negation = flow.maker(parts[0], prims.negative)
    if not negation or not is_same(turned, made):
        return None
    is_turned = is_same(negation.inputs[0], second) and is_same(parts[1], first)
    return (interleaved, [joining, negation]) if is_turned else None


def _rotary_embedding(flow: Dataflow, node: Node) -> Iterator[Match]:
    """x · cos + turned · sin."""
    out = result_of(node).layout
    products = [found for x in node.inputs if (found := flow.maker(x, prims.multiply))]
    if len(products) != 2 or out.dtype not in dtypes.HALF | {dtypes.float32} or not out.ndim:
        return
    for along, across in (products, products[::-1]):
        for x, cos in either_way(along):
            for turned, sin in either_way(across):
                rows = [y.layout.broadcast(out.shape) for y in (x, cos, sin, result_of(node))]
                fits = x.layout.shape == out.shape and all(y.strides[-1] == 1 for y in rows)
                if fits and (turning := _turning(flow, turned, x)):
                    attrs, replaced = {"interleaved": turning[0]}, [*products, *turning[1]]
                    yield Match(prims.rotary_embedding, [x, cos, sin], attrs, replaced)


def _without_axis(x: Use, axis: int) -> Use:
    shape, strides = (each[:axis] + each[axis + 1 :] for each in (x.layout.shape, x.layout.strides))
    return x._replace(layout=strided(x.layout.dtype, shape, strides))


def _repetition_of_heads(flow: Dataflow, x: Use) -> Node | None:
    """The copy that made (batch, heads, length, depth) by repeating each of fewer heads."""
    copy = flow.origin(x, prims.copy)
    if not copy or x.offset or not x.layout.contiguous or not result_of(copy).layout.contiguous:
        return None
    source = copy.inputs[0].layout
    if source.ndim != 5 or source.strides[2] or source.dtype is not x.layout.dtype:
        return None
    batch, groups, repeats, *rest = source.shape
    return copy if x.layout.shape == (batch, groups * repeats, *rest) and source.size else None


def _shared_heads(flow: Dataflow, node: Node) -> Iterator[Match]:
    """Attention on keys and values whose heads were repeated, which it can share instead."""
    copies = [found for x in node.inputs[1:3] if (found := _repetition_of_heads(flow, x))]
    shared = [_without_axis(copy.inputs[0], 2) for copy in copies]
    if len(shared) == 2 and shared[0].layout.shape[1] == shared[1].layout.shape[1]:
        inputs = [node.inputs[0], *shared, *node.inputs[3:]]
        yield Match(prims.attention, inputs, dict(node.attrs), [], copies)


def _product_with_bytes(flow: Dataflow, node: Node) -> Iterator[Match]:
    """A matrix product with 8-bit integers that were first converted to floats."""
    (x, weight), out = node.inputs, result_of(node).layout
    if out.ndim != 2 or out.dtype not in dtypes.HALF | {dtypes.float32} or not weight.layout.size:
        return
    if conversion := flow.origin(weight, prims.cast):
        source, made = conversion.inputs[0], result_of(conversion)
        for axes in ((1, 0), (0, 1)) if made.layout.ndim == 2 else ():
            rows = made._replace(layout=made.layout.permuted(axes))
            is_rows = is_same(rows, weight._replace(layout=weight.layout.permuted((1, 0))))
            if is_rows and source.layout.dtype is dtypes.int8:
                stored = source._replace(layout=source.layout.permuted(axes))
                attrs = {"bits": 8, "group_size": x.layout.shape[1], "shift": "none"}
                attrs["activation_group_size"] = 0
                inputs = [x, stored, constant(1, dtypes.float32)]
                yield Match(prims.quantized_matmul, inputs, attrs, [], [conversion])


def patterns_for(context: Context) -> dict[Primitive, Pattern]:
    """Those whose primitives the server runs fast, by their last call."""
    patterns: dict[Primitive, Pattern] = {
        prims.cast: _norm_between_casts,
        prims.multiply: _norm,
        prims.divide: _norm,
        prims.attention: _shared_heads,
    }
    if context.transport.info.device.startswith("cuda"):
        return patterns
    if prims.rotary_embedding.name in context.primitives:
        patterns[prims.add] = _rotary_embedding
    if prims.quantized_matmul.name in context.primitives:
        patterns[prims.matmul] = _product_with_bytes
    return patterns
