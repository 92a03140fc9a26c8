"""Plans the calls that index by values. Every index is checked on the card before it is used.

CuPy's own would wrap a bad index round, and leave repeated ones to race.
"""

import math
from collections.abc import Sequence

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.core import broadcast_shapes
from opwire.prims.indexing import ScatterMode
from opwire.prims.layout import Shape
from opwire_kernels.cuda.copying import as_bits, copy, densely
from opwire_kernels.cuda.maps import evaluate
from opwire_kernels.cuda.ordering import ascending_order
from opwire_kernels.cuda.recipes import Declined, Recipe, View, planner
from opwire_kernels.cuda.source import Address, Operand, Operands, counter
from opwire_kernels.cuda.streams import CudaStream

# One thread combines the updates of an element. With more of them on average, the host is quicker.
_MOST_REPEATS = 4096
_FOLDS = {"add": "plus", "mul": "times", "min": "smaller", "max": "larger"}


def _selection(
    x: View, indices: Sequence[View], axis: int, trailing: int
) -> tuple[dict[str, Operand], str]:
    """How far into `x` the indices lead, for a loop with `trailing` axes after theirs."""
    operands: dict[str, Operand] = {}
    terms = []
    for number, index in enumerate(indices):
        shape, strides = (*index.shape, *[1] * trailing), (*index.strides, *[0] * trailing)
        operands[f"index{number}"] = index.strided(shape, strides)
        operands[f"extent{number}"] = x.shape[axis + number]
        operands[f"stride{number}"] = x.strides[axis + number]
        terms.append(f"checked(index{number}, extent{number}, fault, op) * stride{number}")
    return operands, " + ".join(terms)


def _unindexed(x: View, axis: int, count: int, picked: Shape) -> View:
    """`x` at index 0 of `count` axes, which give way to broadcast ones."""
    shape = (*x.shape[:axis], *picked, *x.shape[axis + count :])
    return x.strided(shape, (*x.strides[:axis], *[0] * len(picked), *x.strides[axis + count :]))


@planner(prims.gather)
def _gather(recipe: Recipe, x: View, *indices: View, out: View, axis: int) -> None:
    picked = broadcast_shapes(*(index.shape for index in indices))
    operands, distance = _selection(x, indices, axis, len(x.shape) - axis - len(indices))
    operands["x"] = Address(_unindexed(as_bits(x), axis, len(indices), picked))
    recipe.checks = True
    evaluate(recipe, operands, [(as_bits(out), f"x[{distance}]")])


# Sorted, the updates of one element lie side by side, in their first order.
_SET = """
const int64 own = order[place], key = keys[own];
if (place + 1 == count || keys[order[place + 1]] != key) out[key] = updates[own * step];
"""
_COMBINE = """
const int64 key = keys[order[place]];
if (place == 0 || keys[order[place - 1]] != key) {{
    auto total = widen(out[key]);
    for (int64 next = place; next < count && keys[order[next]] == key; next++)
        total = {fold}(total, widen(updates[order[next] * step]));
    assign(out[key], total);
}}
"""


@planner(prims.scatter)
def _scatter(
    recipe: Recipe, x: View, updates: View, *indices: View, out: View, axis: int, mode: ScatterMode
) -> None:
    picked = broadcast_shapes(*(index.shape for index in indices))
    count, targets = math.prod(picked), math.prod(x.shape[axis : axis + len(indices)])
    if mode == "set":
        x, updates, out = map(as_bits, (x, updates, out))
    elif x.dtype in dtypes.COMPLEX or count > _MOST_REPEATS * targets:
        raise Declined
    recipe.checks = True
    target = _unindexed(out, axis, len(indices), (count,))
    if updates.layout.reshaped(target.shape) is None:
        updates = densely(recipe, updates)
    updates = updates.reshaped(*target.shape)
    keys = recipe.temporary(dtypes.int64, picked)
    operands, distance = _selection(out, indices, axis, 0)
    evaluate(recipe, operands, [(keys, distance)])
    operands = {
        "keys": Address(keys.strided((), ())),
        "out": Address(target),
        "updates": Address(updates.narrowed(axis, 0, 1)),
        "step": updates.strides[axis],
        "place": counter(target.shape, {axis: 1}),
        "count": count,
    }
    prelude = _SET if mode == "set" else _COMBINE.format(fold=_FOLDS[mode])
    if count == 1:
        prelude = "const int64 order[2] = {};" + prelude
    else:
        order = ascending_order(recipe, keys.reshaped(1, count))
        operands["order"] = Address(order.strided((), ()))
    # `out` may be a tensor's own memory, so it is written once nothing more can fail.
    _copy_unless_in_place(recipe, x, out)
    evaluate(recipe, operands, (), prelude=prelude, shape=target.shape)


def _copy_unless_in_place(recipe: Recipe, x: View, out: View) -> None:
    copy(recipe, x, out=out)
    launch, places = recipe.steps.pop()

    def unless_in_place(stream: CudaStream, source: int, target: int) -> None:
        if source != target:
            launch(stream, source, target)

    recipe.steps.append((unless_in_place, places))


@planner(prims.checked_ids)
def _checked_ids(recipe: Recipe, ids: View, *, out: View, count: int) -> None:
    recipe.checks = True
    check = "if ((uint64)(int64)id >= (uint64)count) fault->raise(BAD_ID, id, count, op);"
    operands: Operands = {"id": ids, "count": min(max(count, 0), 2**63 - 1)}
    evaluate(recipe, operands, [(out, "id")], prelude=check)


def _grid(recipe: Recipe, x: View, ids: View, axis: int) -> list[View]:
    """Indices in which `ids` picks along `axis`, and every other axis counts itself off."""
    grid = []
    for a, extent in enumerate(x.shape):
        shape = ids.shape if a == axis else (extent, *[1] * (len(x.shape) - 1 - a))
        grid.append(index := recipe.temporary(dtypes.int64, shape))
        if a == axis:
            _checked_ids(recipe, ids, out=index, count=extent)
        else:
            evaluate(recipe, {"place": counter(shape, {0: 1})}, [(index, "place")])
    return grid


@planner(prims.gather_along)
def _gather_along(recipe: Recipe, x: View, ids: View, *, out: View, axis: int) -> None:
    _gather(recipe, x, *_grid(recipe, x, ids, axis), out=out, axis=0)


@planner(prims.scatter_along)
def _scatter_along(
    recipe: Recipe, x: View, updates: View, ids: View, *, out: View, axis: int, mode: ScatterMode
) -> None:
    _scatter(recipe, x, updates, *_grid(recipe, x, ids, axis), out=out, axis=0, mode=mode)
