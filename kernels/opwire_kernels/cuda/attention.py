"""Plans attention: two products on cuBLAS round a masked softmax, a block of queries at a time."""

from opwire import prims
from opwire.prims import dtypes
from opwire_kernels.cuda.copying import densely
from opwire_kernels.cuda.maps import evaluate
from opwire_kernels.cuda.products import product
from opwire_kernels.cuda.recipes import Recipe, View, planner
from opwire_kernels.cuda.rows import Statistic, reduce_rows, row_major
from opwire_kernels.cuda.source import Operand, Operands, counter

_BLOCK_SCORES = 2**25
# With no more queries to a head of keys, as in decoding, plain sums read the cache only once.
_FEW_QUERIES = 4
_SEEN = "key_number >= first && key_number < end"


@planner(prims.attention)
def _attention(recipe: Recipe, *inputs: View, out: list[View], scale: float) -> None:
    query, key, value, *rest = inputs
    (batch, heads, queries, _), (_, groups, keys, _) = query.shape, key.shape

    def grouped(x: View) -> View:
        """(batch, groups, heads in a group, queries, last axis)."""
        x = x.broadcast((batch, heads, queries, x.shape[-1] if x.shape else 1))
        return x.reshaped(batch, groups, heads // groups, *x.shape[2:])

    ranges = [x.broadcast((batch, queries)).with_axis(1).with_axis(3) for x in rest[:2]]
    operands = [query, *ranges, *rest[2:], out[0], out[1].with_axis(3), out[2].with_axis(3)]
    if heads // groups * queries > _FEW_QUERIES:
        key, value = densely(recipe, key), _seen_values(recipe, value, *ranges)
    step = max(1, _BLOCK_SCORES // (batch * heads * keys))
    for start in range(0, queries, step):
        block = [grouped(x).narrowed(3, start, min(step, queries - start)) for x in operands]
        with recipe.scope():
            _attend(recipe, key, value, block, scale, heads // groups * queries <= _FEW_QUERIES)


def _seen_values(recipe: Recipe, value: View, first: View, end: View) -> View:
    """Past a sample's length a cache may hold anything, and 0 · NaN is NaN."""
    batch, _, keys, _ = value.shape
    shape = (batch, 1, first.shape[2], keys)
    used = recipe.temporary(dtypes.bool_, (batch, 1, 1, keys))
    operands: Operands = {"first": first, "end": end, "key_number": counter(shape, {3: 1})}
    anyone = Statistic("anyone", "larger", _SEEN, dtypes.int32)
    reduce_rows(recipe, row_major(shape), (2,), operands, [anyone], each_row=[(used, "anyone")])
    cleared = recipe.temporary(value.dtype, value.shape)
    evaluate(recipe, {"x": value, "used": used.permuted(0, 1, 3, 2)}, [(cleared, "used ? x : 0")])
    return cleared


def _attend(
    recipe: Recipe, key: View, value: View, block: list[View], scale: float, few: bool
) -> None:
    query, first, end, *masks, out, largest, total = block
    real, shape = largest.dtype, (*query.shape[:4], key.shape[2])
    scores = recipe.temporary(real, shape)
    weights = scores if few or real is out.dtype else recipe.temporary(out.dtype, shape)
    ranges: dict[str, Operand] = {"first": first, "end": end, "key_number": counter(shape, {4: 1})}
    if few:
        pairs = {"q": query.with_axis(4), "k": key.with_axis(2).with_axis(2)}
        dot, results = Statistic("dot", "plus", "q * k", real), [(scores.with_axis(5), "dot")]
        reduce_rows(recipe, row_major((*shape, key.shape[3])), (5,), pairs, [dot], each_row=results)
    else:
        product(
            recipe, _stacked(densely(recipe, query)), key.permuted(0, 1, 3, 2), out=_stacked(scores)
        )
    _softmax(recipe, {**ranges, "raw": scores, "scale": scale}, masks, weights, largest, total)
    if few:
        lead = row_major((*shape, value.shape[3]))
        operands: Operands = {
            "w": weights.with_axis(5),
            "v": value.with_axis(2).with_axis(2),
            "first": first.with_axis(5),
            "end": end.with_axis(5),
            "key_number": counter(lead.shape, {4: 1}),
        }
        mixed = Statistic("mixed", "plus", f"{_SEEN} ? w * v : 0", real)
        results = [(out.with_axis(4), "total == 0 ? 0 : mixed")]
        reduce_rows(
            recipe, lead, (4,), {**operands, "total": total.with_axis(5)}, [mixed], each_row=results
        )
    else:
        result = recipe.temporary(out.dtype, out.shape)
        product(recipe, _stacked(weights), value, out=_stacked(result))
        evaluate(recipe, {"x": result, "total": total}, [(out, "total == 0 ? 0 : x")])


def _stacked(x: View) -> View:
    """The queries of a group's heads as the rows of one matrix."""
    return x.reshaped(*x.shape[:2], x.shape[2] * x.shape[3], x.shape[4])


def _softmax(
    recipe: Recipe,
    operands: dict[str, Operand],
    masks: list[View],
    weights: View,
    largest: View,
    total: View,
) -> None:
    real, seen, score = largest.dtype, _SEEN, "raw * scale"
    for mask in masks:
        operands["mask"] = mask
        seen, score = (
            (f"{seen} && mask", score) if mask.dtype.kind == "b" else (seen, f"{score} + mask")
        )
    shift = "(peak == -INFINITE ? 0 : peak)"
    reduce_rows(
        recipe,
        weights.layout,
        (4,),
        operands,
        [
            Statistic("peak", "larger", "score", real),
            Statistic("sum", "plus", f"exp(score - {shift})", real),
        ],
        each_row=[(largest, f"sum != sum ? sum : {shift}"), (total, "sum")],
        each_element=[(weights, f"sum == 0 ? 0 : exp(score - {shift}) * (1 / sum)")],
        prelude=f"const real score = {seen} ? {score} : -INFINITE;",
        real=real,
    )
