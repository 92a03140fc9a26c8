"""Plans the kernel of include/regions.cuh."""

from opwire import prims
from opwire.prims.layout import Shape
from opwire.prims.sampling import RegionMethod
from opwire_kernels.cuda.maps import evaluate
from opwire_kernels.cuda.recipes import Recipe, View, planner
from opwire_kernels.cuda.source import Address, Operand, counter

_POOL = """
const Region<real> region(numbers_of_region, region_step);
real mean = 0;
if (!region.is_among(batch)) {{
    if ({reads}) fault->raise(BAD_IMAGE, region.image, batch, move);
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
