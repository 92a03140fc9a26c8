"""Grouped products. A group's size is known only when the call runs, so it is planned then."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout, dense, strided
from opwire_kernels.arrays import Array, array_over
from opwire_kernels.cpu.products.blas import plan_blas
from opwire_kernels.cpu.staging import aligned
from opwire_kernels.memory import ALIGNMENT
from opwire_kernels.reference.products import group_slices
from opwire_kernels.table import Plan, plan_call, tuned

_NO_BIAS = np.zeros((), np.float32)


@lru_cache(maxsize=2048)
def _product(x1: Layout, x2: Layout, out: Layout) -> Plan:
    if x1.dtype is dtypes.int8:
        return plan_call(prims.int8_matmul, [x1, x2], (out,), {})
    # A group's weight is not prepacked, and one row does not repay packing it.
    is_by_vector = x1.shape[0] == 1 and x1.dtype is out.dtype is dtypes.float32
    if is_by_vector and (by_vector := plan_blas(x1, x2, out)):
        return by_vector
    if x1.dtype is out.dtype:
        return plan_call(prims.matmul, [x1, x2], (out,), {})
    plan = plan_call(prims.biased_matmul, [x1, x2, dense(dtypes.float32, ())], (out,), {})
    return plan._replace(run=lambda *inputs, **rest: plan.run(*inputs, _NO_BIAS, **rest))


def _matrix(x: Layout, rows: int | None = None) -> Layout:
    """One matrix of `x`, or so many of its rows."""
    return strided(x.dtype, (rows or x.shape[-2], x.shape[-1]), x.strides[-2:])


def _run(plan: Plan, x1: Array, x2: Array, out: Array, scratch: Array) -> None:
    if not plan.scratch:
        plan.run(x1, x2, out=out)
        return
    if plan.scratch > scratch.size:  # a few rows can need a little more than all of them do
        spare = np.empty(plan.scratch + ALIGNMENT, np.uint8)
        scratch = spare[-spare.ctypes.data % ALIGNMENT :]
    plan.run(x1, x2, out=out, scratch=scratch)


def _lending(run: Callable[..., None], *samples: Plan) -> Plan:
    scratch = max(ALIGNMENT, *(plan.scratch for plan in samples))
    return Plan(run, scratch, max(plan.temporaries for plan in samples))


@tuned(prims.grouped_matmul)
def _grouped_matmul(x1: Layout, x2: Layout, ends: Layout, *, out: Layout, widens: bool) -> Plan:
    def plan_for(rows: int) -> Plan:
        return _product(_matrix(x1, rows), weight, _matrix(result, rows))

    def run(x1: Array, x2: Array, ends: Array, *, out: Array, scratch: Array) -> None:
        *groups, spare = group_slices(ends, len(x1))
        out[spare] = 0
        for group, rows in enumerate(groups):
            if count := rows.stop - rows.start:
                _run(plan_for(count), x1[rows], x2[group], out[rows], scratch)

    weight, result = _matrix(x2), out
    return _lending(run, plan_for(1), plan_for(x1.shape[0]))


def _outer(x1: Layout, x2: Layout, out: Layout) -> Plan:
    """The product for one group, which is given by its `rows`."""

    def plan_for(rows: int) -> Plan:
        return _product(_matrix(x1, rows).permuted((1, 0)), _matrix(x2, rows), result)

    def run(x1: Array, x2: Array, rows: slice, *, out: Array, scratch: Array) -> None:
        if count := rows.stop - rows.start:
            _run(plan_for(count), x1[rows].T, x2[rows], out, scratch)
        else:
            out[...] = 0

    result = _matrix(out)
    return _lending(run, plan_for(1), plan_for(x1.shape[0]))


@tuned(prims.grouped_outer)
def _grouped_outer(x1: Layout, x2: Layout, ends: Layout, *, out: Layout, widens: bool) -> Plan:
    outer = _outer(x1, x2, out)

    def run(x1: Array, x2: Array, ends: Array, *, out: Array, scratch: Array) -> None:
        for rows, matrix in zip(group_slices(ends, len(x1)), out, strict=False):
            outer.run(x1, x2, rows, out=matrix, scratch=scratch)

    return outer._replace(run=run)


@tuned(prims.add_grouped_outer)
def _add_grouped_outer(
    base: Layout, x1: Layout, x2: Layout, ends: Layout, *, out: Layout, widens: bool
) -> Plan:
    term = dense(out.dtype, out.shape[1:])
    outer, held = _outer(x1, x2, term), aligned(term.nbytes)
    add = plan_call(prims.add, [_matrix(base), term], (_matrix(out),), {})

    def run(base: Array, x1: Array, x2: Array, ends: Array, *, out: Array, scratch: Array) -> None:
        product = array_over(scratch, term)
        for rows, start, matrix in zip(group_slices(ends, len(x1)), base, out, strict=False):
            outer.run(x1, x2, rows, out=product, scratch=scratch[held:])
            _run(add, start, product, matrix, scratch[held:])

    return Plan(run, held + outer.scratch, outer.temporaries)
