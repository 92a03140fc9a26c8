"""Plans resampling.c, for interpolation and the transpose of average pooling."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, Shape, dense
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.native import THREADS, ceil_div, launch, share
from opwire_kernels.cpu.nests import ALL_ELEMENT_TYPES, in_precision, lanes_of
from opwire_kernels.cpu.staging import in_order, staged
from opwire_kernels.cpu.windows import has_channels_last
from opwire_kernels.reference.resampling import MATRICES, Matrix, most_terms
from opwire_kernels.table import Plan, note_table, tuned

# Plans are cached, so their tables have to stay small.
_MOST_TERMS = 2**19
# The longest rows that are transposed, which keeps them in the second-level cache.
_MOST_COLUMNS = 4096
# For each element read or written.
_MOST_PIXEL_TERMS = 16
# Small planes are taken together, up to about this many floats.
_GROUP_FLOATS = 4096
# Picking out an element costs as much as copying this many in order.
_PICKING_COST = 8


def _axis_order(source: Shape, target: Shape) -> list[int]:
    """Shrink, then grow. The last axis, which costs most, goes where the plane is smallest."""
    *others, last = range(len(source))
    shrinking = [axis for axis in others if target[axis] < source[axis]]
    return [*shrinking, last, *(axis for axis in others if axis not in shrinking)]


def _separable(primitive: Primitive, x: Layout, *, out: Layout, **attrs: Any) -> Plan | None:
    if x.dtype not in dtypes.FLOATING or most_terms(x, out, attrs.get("window")) > _MOST_TERMS:
        return None
    matrices = MATRICES[primitive](x.shape[2:], **attrs)
    if x.ndim == 4 and has_channels_last(x) and (plan := _by_pixels(matrices, x, out)):
        return plan
    source, result, loaders = in_order(x, range(x.ndim)), in_order(out, range(x.ndim)), []
    if source is not x or x.dtype in dtypes.HALF:
        used = [np.unique(matrix.indices) for matrix in matrices]
        if 0 < _PICKING_COST * math.prod(map(len, used)) <= math.prod(x.shape[2:]):
            note_table(sum(places.nbytes for places in used))
            matrices = [matrix[:, places] for matrix, places in zip(matrices, used, strict=True)]
            source = dense(source.dtype, (*x.shape[:2], *map(len, used)))
            loaders = [lambda x, *, out: np.copyto(out, x[(..., *np.ix_(*used))])]
    plan = _passes(matrices, source, out)._replace(temporaries=source.nbytes * len(loaders))
    return staged(plan, (x, out), (source, result), loaders)


def _tables(matrices: list[Matrix], dtype: DType, steps: Sequence[int]) -> dict[str, Array]:
    """The matrices' rows follow each other, in the order of the axes."""
    terms = np.concatenate([[0], *(np.diff(matrix.indptr) for matrix in matrices)])
    sources = [x.indices * np.int64(step) for x, step in zip(matrices, steps, strict=True)]
    weights = np.concatenate([matrix.data for matrix in matrices], dtype=dtypes.accumulator(dtype))
    starts = np.cumsum(terms, dtype=np.int64)
    return {
        "starts": starts,
        "sources": np.concatenate(sources, dtype=np.int64),
        "weights": weights,
    }


def _by_pixels(matrices: list[Matrix], x: Layout, out: Layout) -> Plan | None:
    """Both axes at once, unless that takes many more terms than one after the other."""
    cost = math.prod(x.shape[:2]) * math.prod(matrix.nnz for matrix in matrices)
    if cost > _MOST_PIXEL_TERMS * (x.size + out.size):
        return None
    source, result = (in_order(each, (0, 2, 3, 1)) for each in (x, out))
    samples, channels, height, width = out.shape
    chunk, tasks = share(samples * height, (cost + out.size) // (samples * height))
    fields: dict[str, Any] = _tables(matrices, x.dtype, source.strides[2:])
    fields |= {"type": ALL_ELEMENT_TYPES[x.dtype], "rows": samples * height, "chunk": chunk}
    fields |= {"height": height, "width": width, "channels": channels}
    kernel = in_precision("resample_pixels", x.dtype)
    run = launch(kernel, tasks, cost + out.size, sample_stride=x.size // samples, **fields)
    return staged(Plan(run), (x, out), (source, result))


def _passes(matrices: list[Matrix], x: Layout, out: Layout) -> Plan:
    shape, target = list(x.shape[2:]), out.shape[2:]
    passes, sizes = [], []
    for axis in _axis_order(x.shape[2:], target):
        outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        passes.append((outer, shape[axis], target[axis], inner, sum(target[:axis])))
        shape[axis] = target[axis]
        sizes.append(math.prod(shape))
    planes, cost = math.prod(x.shape[:2]), 2 * (x.size + out.size)
    chunk, tasks = share(planes, cost // planes)
    between = max([x.size // planes, *sizes] if x.dtype in dtypes.HALF else sizes[:-1], default=0)
    lanes = lanes_of(x.dtype)
    # A pass along the last axis takes a row in each lane.
    rows = next(outer for outer, *_, inner, _ in reversed(passes) if inner == 1)
    group = min(chunk, max(ceil_div(_GROUP_FLOATS, between or _GROUP_FLOATS), lanes // rows))
    # Transposing a row pays only if much of it is read.
    columns = x.shape[-1] if x.shape[-1] <= min(_MOST_COLUMNS, 2 * matrices[-1].nnz) else 0
    half = ceil_div(group * between, lanes) * lanes
    run = launch(
        in_precision("separable", x.dtype),
        tasks,
        cost,
        passes=np.array(passes, np.int64),
        **_tables(matrices, x.dtype, [1] * len(matrices)),
        type=ALL_ELEMENT_TYPES[x.dtype],
        columns=columns,
        pass_count=len(passes),
        planes=planes,
        chunk=chunk,
        group=group,
        half=half,
        plane_inputs=x.size // planes,
        plane_outputs=out.size // planes,
    )
    # The kernel is always passed scratch, even where one pass needs none.
    reals = (2 * half + columns * lanes) * (THREADS if tasks > 1 else 1)
    return Plan(run, max(reals * max(x.dtype.itemsize, 4), 1))


for _primitive in MATRICES:
    tuned(_primitive)(partial(_separable, _primitive))
