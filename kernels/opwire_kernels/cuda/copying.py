"""Plans the calls that only move elements."""

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.layout import Shape, dense, strided
from opwire_kernels.cuda.maps import evaluate
from opwire_kernels.cuda.recipes import Recipe, View, planner

_BY_SIZE = {x.itemsize: x for x in (*dtypes.UNSIGNED, dtypes.complex128)}


def as_bits(x: View) -> View:
    """So that one kernel serves all dtypes of a size, and every NaN keeps its bits."""
    return x._replace(layout=strided(_BY_SIZE[x.dtype.itemsize], x.shape, x.strides))


@planner(prims.copy, prims.frozen)
def copy(recipe: Recipe, x: View, *, out: View) -> None:
    """Converts too, between real dtypes."""
    if x.dtype is out.dtype:
        x, out = as_bits(x), as_bits(out)
    evaluate(recipe, {"x": x}, [(out, "x")])


def lies_in(x: View, order: Shape | None) -> bool:
    """Whether it is dense, with its axes in this order or else row-major."""
    return x.layout.permuted(order or range(len(x.shape))).contiguous


def densely(
    recipe: Recipe, x: View, order: Shape | None = None, dtype: DType | None = None
) -> View:
    """`x` itself if it lies so and has that dtype, and else a copy that does."""
    dtype = x.dtype if dtype is None else dtype
    if dtype is x.dtype and lies_in(x, order):
        return x._replace(layout=dense(dtype, x.shape, order))
    staged = recipe.temporary(dtype, x.shape, order)
    copy(recipe, x, out=staged)
    return staged


@planner(prims.concat)
def _concat(recipe: Recipe, *parts: View, out: View, axis: int) -> None:
    start = 0
    for part in parts:
        if part.layout.size:
            copy(recipe, part, out=out.narrowed(axis, start, part.shape[axis]))
        start += part.shape[axis]


@planner(prims.view)
def _view(recipe: Recipe, x: View, *, out: View, shape: Shape, strides: Shape, offset: int) -> None:
    copy(recipe, densely(recipe, x).strided(shape, strides, offset), out=out)


@planner(prims.update_view)
def _update_view(
    recipe: Recipe, x: View, values: View, *, out: View, strides: Shape, offset: int
) -> None:
    result = out if out.layout.contiguous else recipe.temporary(out.dtype, out.shape)
    copy(recipe, x, out=result)
    copy(recipe, values, out=result.strided(values.shape, strides, offset))
    if result is not out:
        copy(recipe, result, out=out)
