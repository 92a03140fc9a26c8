"""Plans csrc/kernels/products/blas.c, which calls OpenBLAS on tiles."""

import math

from opwire.prims.layout import Layout, dense, strided
from opwire_kernels.blas_layouts import INT_LIMIT, blas_form
from opwire_kernels.cpu.native import GRAIN, THREADS, ceil_div, launch, share
from opwire_kernels.cpu.nests import nest
from opwire_kernels.cpu.openblas import cblas_address
from opwire_kernels.cpu.products.contraction import TERMS_PER_ELEMENT
from opwire_kernels.cpu.products.matrices import leading_axes
from opwire_kernels.cpu.staging import plain, staged
from opwire_kernels.table import Plan

# A call of BLAS cannot be stopped, so it gets about this cost at most. Its own loops take a few
# hundred terms at a time, so nothing is lost while it has this many.
LONGEST_CALL, _LEAST_TERMS = 2**28, 512
# By a vector, BLAS keeps a few running sums, fewer on Arm, which drift over more terms than this.
_MOST_VECTOR_TERMS = 2**15


def _term_cost(rows: int, columns: int) -> int:
    return rows * columns // TERMS_PER_ELEMENT + rows + columns


def _plan(a: Layout, b: Layout, out: Layout) -> Plan | None:
    if math.prod(b.shape[:-2]) == 1:  # one tall product is faster than many short ones
        tall = a.reshaped((a.size // a.shape[-1], a.shape[-1]))
        if tall and blas_form(tall):
            a, b = tall, strided(b.dtype, b.shape[-2:], b.strides[-2:])
            out = dense(out.dtype, (a.shape[0], b.shape[1]))
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    batch = nest(out.shape[:-2], [leading_axes(x) for x in (a, b, out)])
    a_form, b_form = blas_form(a), blas_form(b)
    if not (batch and a_form and b_form) or max(rows, columns, depth) >= INT_LIMIT:
        return None
    if rows == columns == 1 and b.strides[-2] == 1:
        b_form = True, depth  # as a row, `b` is summed in vectors, and so drifts far less
    cost = rows * columns * depth // TERMS_PER_ELEMENT + (rows + columns) * depth + 64
    chunk, tasks = share(batch.size, cost)
    # Each tile packs the operand that is not cut, so there are no more than the threads need.
    cuts = max(1, min(THREADS // math.gcd(THREADS, tasks), cost // (2 * GRAIN)))
    tile = [rows, columns]
    if tasks < 4 * THREADS:
        tile[columns > rows] = ceil_div(max(tile), 16 * cuts) * 16
    while _term_cost(*tile) * min(depth, _LEAST_TERMS) > LONGEST_CALL:
        tile[tile[1] > tile[0]] = ceil_div(max(tile), 32) * 16
    calls = ceil_div(_term_cost(*tile) * depth, LONGEST_CALL)
    if min(rows, columns) == 1:
        calls = max(calls, ceil_div(depth, _MOST_VECTOR_TERMS))
    run = launch(
        f"blas_{out.dtype}",
        tasks * ceil_div(rows, tile[0]) * ceil_div(columns, tile[1]),
        cost * batch.size,
        gemm=cblas_address("gemm", out.dtype),
        gemv=cblas_address("gemv", out.dtype),
        rows=rows,
        columns=columns,
        depth=depth,
        tile_rows=tile[0],
        tile_columns=tile[1],
        tile_depth=ceil_div(depth, calls),
        chunk=chunk,
        a_transposed=a_form[0],
        a_leading=a_form[1],
        b_transposed=b_form[0],
        b_leading=b_form[1],
        batch=batch.packed,
    )
    return Plan(run)


def plan_blas(x1: Layout, x2: Layout, out: Layout) -> Plan | None:
    a, b = (plain(x, keeps_strides=blas_form(x) is not None) for x in (x1, x2))
    plan = _plan(a, b, plain(out))
    return plan and staged(plan, (x1, x2, out), (a, b, plain(out)))
