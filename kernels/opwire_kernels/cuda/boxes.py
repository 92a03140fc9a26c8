"""Plans the kernels of include/boxes.cuh and include/regions.cuh."""

import math

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.boxes import OverlapBase
from opwire.prims.layout import Shape
from opwire.prims.regions import RegionMethod
from opwire_kernels.cuda.copying import densely
from opwire_kernels.cuda.maps import evaluate
from opwire_kernels.cuda.ordering import ascending_order
from opwire_kernels.cuda.recipes import Declined, Recipe, View, planner
from opwire_kernels.cuda.rows import Statistic, reduce_rows
from opwire_kernels.cuda.source import Address, Operand, Source, counter

_HEADER = "boxes.cuh"
# A list has a bit for each pair of its boxes.
_MOST_WORDS, _MOST_MASKS = 1024, 2**26


def _kind(boxes: View) -> str:
    return "Upright<real>" if boxes.shape[-1] == 4 else "Rotated<real>"


def _starts(x: View) -> View:
    return x.strided(x.shape[:-1], x.strides[:-1])


@planner(prims.box_overlap)
def _box_overlap(
    recipe: Recipe,
    first: View,
    second: View,
    *,
    out: View,
    over: OverlapBase,
    margin: float,
    epsilon: float,
) -> None:
    rank = len(out.shape)
    operands: dict[str, Operand] = {
        "first": Address(_starts(first).with_axis(rank - 1)),
        "second": Address(_starts(second).with_axis(rank - 2)),
        "first_step": first.strides[-1],
        "second_step": second.strides[-1],
        "margin": margin,
        "epsilon": epsilon,
    }
    prelude = f"""
        const {_kind(first)} a(first, first_step), b(second, second_step);
        const auto both = a.shared(b);
    """
    value = {
        "nothing": "both",
        "union": "both / (a.area(margin) + b.area(margin) - both + epsilon)",
        "first": "both / (a.area(margin) + epsilon)",
    }[over]
    evaluate(recipe, operands, [(out, value)], prelude=prelude, real=out.dtype, header=_HEADER)


_KEEP = """
const index list = blockIdx.x;
{locate}
{values}
if (fault->kind) return;
const int64 count = keep_boxes(masks, words, order, candidates, kept, limit);
if (threadIdx.x == 0) {stores}
"""


@planner(prims.nms)
def _nms(recipe: Recipe, *inputs: View, out: list[View], limit: int, inclusive: bool) -> None:
    count, real = inputs[0].shape[-2], inputs[0].dtype
    lists, words = math.prod(inputs[0].shape[:-2]), -(-count // 64)
    if words > _MOST_WORDS or lists * count * words > _MOST_MASKS or not out[0].layout.contiguous:
        raise Declined
    boxes, scores, iou_threshold, score_threshold = (
        densely(recipe, x).reshaped(lists, *rest)
        for x, rest in zip(inputs, (inputs[0].shape[-2:], (count,), (1, 1), (1,)), strict=True)
    )
    # Candidates come first, by falling score.
    passes = f"score {'>=' if inclusive else '>'} least"
    keys = recipe.temporary(dtypes.int64 if real is dtypes.float64 else dtypes.int32, scores.shape)
    candidates = recipe.temporary(dtypes.int64, (lists, 1))
    reduce_rows(
        recipe,
        scores.layout,
        (1,),
        {"score": scores, "least": score_threshold},
        [Statistic("passed", "plus", passes, dtypes.int64)],
        each_row=[(candidates, "passed")],
        each_element=[(keys, "sort_key(0 - score)")],
    )
    order = ascending_order(recipe, keys)
    masks = recipe.temporary(dtypes.uint64, (lists, count, words))
    operands: dict[str, Operand] = {
        "boxes": Address(boxes.narrowed(1, 0, 1).narrowed(2, 0, 1)),
        "pitch": boxes.shape[2],
        "order": Address(order.narrowed(1, 0, 1).with_axis(2)),
        "candidates": candidates.with_axis(2),
        "own": counter(masks.shape, {1: 1}),
        "word": counter(masks.shape, {2: 1}),
        "threshold": iou_threshold,
    }
    bits = f"suppressed<{_kind(boxes)}>(boxes, pitch, order, candidates, own, word, threshold)"
    evaluate(recipe, operands, [(masks, bits)], real=real, header=_HEADER)
    operands = {
        "masks": Address(_starts(_starts(masks))),
        "order": Address(_starts(order)),
        "candidates": _starts(candidates),
        "kept": Address(_starts(out[0].reshaped(lists, limit))),
        "words": words,
        "limit": limit,
    }
    source = Source((lists,), operands, [(out[1].reshaped(lists), "count")], real)
    body = _KEEP.format(
        locate=source.locate("list", (0,), "at"),
        values=source.values(),
        stores=source.stores(source.results),
    )
    source.launch(recipe, body, (lists,), 256, _HEADER)


_POOL = """
const Region<real> region(numbers_of_region, region_step);
real mean = 0;
if (!region.is_among(batch)) {{
    if ({reads}) fault->raise(BAD_IMAGE, region.image, batch, op);
}} else if (region.is_finite()) {{
    mean = plane_of<real>(x + (int64)region.image * image_step, down, across).mean(
        {bins}<real>(region.top, region.height, tall, bin_row, height{samples}),
        {bins}<real>(region.left, region.width, wide, bin_column, width{samples}));
}}
"""
_BILINEAR = _POOL.format(reads="true", bins="Points", samples=", samples")
_POSITION_SENSITIVE = _POOL.format(
    reads=(
        "region.is_finite() && touches_a_pixel(region.top, region.height, tall, height)"
        " && touches_a_pixel(region.left, region.width, wide, width)"
    ),
    bins="Pixels",
    samples="",
)


@planner(prims.roi_pool)
def _roi_pool(
    recipe: Recipe,
    x: View,
    regions: View,
    *,
    out: View,
    bins: Shape,
    method: RegionMethod,
    samples: int,
) -> None:
    image_step, channel_step, down, across = x.strides
    planes = (1, 0, 0) if method == "bilinear" else (bins[0] * bins[1], bins[1], 1)
    operands: dict[str, Operand] = {
        "x": Address(x.strided(out.shape[1:], [channel_step * count for count in planes])),
        "numbers_of_region": Address(regions.narrowed(1, 0, 1).with_axis(2).with_axis(2)),
        "region_step": regions.strides[1],
        "bin_row": counter(out.shape, {2: 1}),
        "bin_column": counter(out.shape, {3: 1}),
        "batch": x.shape[0],
        "height": x.shape[2],
        "width": x.shape[3],
        "image_step": image_step,
        "down": down,
        "across": across,
        "tall": bins[0],
        "wide": bins[1],
        "samples": samples,
    }
    recipe.checks = True
    prelude = _BILINEAR if method == "bilinear" else _POSITION_SENSITIVE
    results = [(out, "mean")]
    evaluate(recipe, operands, results, prelude=prelude, real=regions.dtype, header="regions.cuh")
