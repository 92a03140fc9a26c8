"""Plans resampling.c, for interpolation and the transpose of average pooling."""

import math
from functools import partial
from typing import Any

import numpy as np

from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire.prims.layout import Layout, Shape, dense
from opwire_kernels.cpu.native import THREADS, Constants, ceil_div, launch, share
from opwire_kernels.cpu.nests import in_precision
from opwire_kernels.cpu.staging import plain, staged
from opwire_kernels.reference.resampling import MATRICES, Matrix, most_terms
from opwire_kernels.table import Plan, note_table, tuned

# Plans are cached, so their tables have to stay small.
_MOST_TERMS = 2**19
_C = Constants("resampling")
# Small planes are taken together, up to about this many floats.
_GROUP_FLOATS = 4096
# Picking out an element costs as much as copying this many in order.
_PICKING_COST = 8


def _axis_order(source: Shape, target: Shape) -> list[int]:
    """Shrink, then grow. The last axis, which has no vectors, goes where the plane is smallest."""
    *others, last = range(len(source))
    shrinking = [axis for axis in others if target[axis] < source[axis]]
    return [*shrinking, last, *(axis for axis in others if axis not in shrinking)]


def _separable(primitive: Primitive, x: Layout, *, out: Layout, **attrs: Any) -> Plan | None:
    if x.dtype not in dtypes.FLOATING or most_terms(x, out, attrs.get("window")) > _MOST_TERMS:
        return None
    matrices = MATRICES[primitive](x.shape[2:], **attrs)
    source, loaders = plain(x), []
    if source is not x:
        used = [np.unique(matrix.indices) for matrix in matrices]
        if 0 < _PICKING_COST * math.prod(map(len, used)) <= math.prod(x.shape[2:]):
            note_table(sum(places.nbytes for places in used))
            matrices = [matrix[:, places] for matrix, places in zip(matrices, used, strict=True)]
            source = dense(source.dtype, (*x.shape[:2], *map(len, used)))
            loaders = [lambda x, *, out: np.copyto(out, x[(..., *np.ix_(*used))])]
    plan = _passes(matrices, source, out)._replace(temporaries=source.nbytes * len(loaders))
    return staged(plan, (x, out), (source, plain(out)), loaders)


def _passes(matrices: list[Matrix], x: Layout, out: Layout) -> Plan:
    shape, target = list(x.shape[2:]), out.shape[2:]
    # The matrices' rows follow each other, in the order of the axes.
    terms = np.concatenate([[0], *(np.diff(matrix.indptr) for matrix in matrices)])
    passes, sizes = [], []
    for axis in _axis_order(x.shape[2:], target):
        outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        passes.append((outer, shape[axis], target[axis], inner, sum(target[:axis])))
        shape[axis] = target[axis]
        sizes.append(math.prod(shape))
    planes, cost = math.prod(x.shape[:2]), 2 * (x.size + out.size)
    chunk, tasks = share(planes, cost // planes)
    between = max(sizes[:-1], default=0)
    group = min(chunk, ceil_div(_GROUP_FLOATS, between) if between else _C.ROWS)
    run = launch(
        in_precision("separable", x.dtype),
        tasks,
        cost,
        passes=np.array(passes, np.int64),
        starts=np.cumsum(terms, dtype=np.int64),
        sources=np.concatenate([matrix.indices for matrix in matrices], dtype=np.int64),
        weights=np.concatenate([matrix.data for matrix in matrices], dtype=x.dtype),
        pass_count=len(passes),
        planes=planes,
        chunk=chunk,
        group=group,
        half=group * between,
        plane_inputs=x.size // planes,
        plane_outputs=out.size // planes,
    )
    # The kernel is always passed scratch, even where one pass needs none.
    halves = 2 * (THREADS if tasks > 1 else 1)
    return Plan(run, max(halves * group * between * x.dtype.itemsize, 1))


for _primitive in MATRICES:
    tuned(_primitive)(partial(_separable, _primitive))
