"""Matrix products as contractions, but for those that OpenBLAS takes."""

import math
from collections.abc import Callable
from typing import Any

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout, dense
from opwire_kernels.cpu.blas import leading_axes, plan_blas
from opwire_kernels.cpu.contraction import (
    PANEL,
    Arithmetic,
    Contraction,
    Loop,
    merged,
    plan_contraction,
    size_of,
)
from opwire_kernels.cpu.formulas import NO_FORMULA
from opwire_kernels.cpu.fusions import with_epilogue
from opwire_kernels.cpu.native import LANES, NEST_RANK, Formula
from opwire_kernels.cpu.pairs import can_pair, paired
from opwire_kernels.cpu.staging import plain, staged
from opwire_kernels.table import Plan, tuned

# Pairing the left operand takes a pass of its own, which smaller products do not repay.
_LEAST_PAIRED = 2**16
# With up to this many columns and far more rows, the rows go in the lanes.
_FEW_COLUMNS = LANES // 2
# A left operand whose terms are not adjacent is copied, if more columns than this read it.
_COPYING_COLUMNS = 2 * PANEL


def as_contraction(a: Layout, b: Layout, out: Layout, **settings: Any) -> Contraction | None:
    """`a` is of words, each with as many terms as make up `b`'s. A bias would go by its rows."""
    leading = out.shape[:-2]
    biases = dense(out.dtype, a.shape[:-1]).broadcast(out.shape[:-1])
    strides = [leading_axes(x).broadcast(leading).strides for x in (a, b, out)]
    axes = list(map(Loop, leading, *strides, biases.strides))
    # Products with the same `b` are one tall product.
    batch, rows = merged([x for x in axes if x.b]), [x for x in axes if not x.b]
    rows = merged(
        [*rows, Loop(out.shape[-2], a.strides[-2], 0, out.strides[-2], biases.strides[-1])]
    )
    if max(len(batch), len(rows)) > NEST_RANK:
        return None
    columns = [Loop(out.shape[-1], b=b.strides[-1], out=out.strides[-1])]
    terms = [Loop(a.shape[-1], a.strides[-1], b.shape[-2] // a.shape[-1] * b.strides[-2])]
    return Contraction(batch, rows, columns, terms, b.dtype, out, gap=b.strides[-2], **settings)


def _plan_floats(
    x1: Layout, x2: Layout, out: Layout, epilogue: Formula, *, packs: bool
) -> Plan | None:
    loaders: list[Callable[..., object]] = []
    if can_pair((x1, x1.ndim - 1)) and out.size * x1.shape[-1] >= _LEAST_PAIRED:
        a, loader = paired(x1, x1.ndim - 1)
        loaders.append(loader)
    else:
        a = plain(x1, keeps_strides=x1.strides[-1] == 1 or out.shape[-1] <= _COPYING_COLUMNS)
    arithmetic = Arithmetic.PAIRS if loaders else Arithmetic.FLOATS
    if (problem := as_contraction(a, x2, out, arithmetic=arithmetic, epilogue=epilogue)) is None:
        return None
    plan = plan_contraction(problem, packs=packs and size_of(problem.batch) == 1)
    return plan and staged(plan, (x1, x2, out), (a, x2, out), loaders)


def _transposed(x: Layout) -> Layout:
    return x.permuted((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


@tuned(prims.matmul)
@with_epilogue(prims.matmul)
def _matmul(x1: Layout, x2: Layout, *, out: Layout, epilogue: Formula = NO_FORMULA) -> Plan | None:
    if out.dtype not in dtypes.FLOATING:
        return None
    rows, columns, stacked = out.shape[-2], out.shape[-1], math.prod(x2.shape[:-2]) > 1
    # These read a matrix once, with nothing to gain from packing it.
    by_vector = columns == 1 or (rows == 1 and (stacked or columns < LANES))
    if out.dtype is dtypes.float64 or (out.dtype is dtypes.float32 and by_vector):
        return plan_blas(x1, x2, out) if epilogue is NO_FORMULA else None
    if columns > _FEW_COLUMNS or rows < 4 * columns:
        return _plan_floats(x1, x2, out, epilogue, packs=True)
    plan = _plan_floats(_transposed(x2), _transposed(x1), _transposed(out), epilogue, packs=False)
    return plan and plan._replace(
        run=lambda x1, x2, out, **rest: plan.run(x2.mT, x1.mT, out=out.mT, **rest)
    )
