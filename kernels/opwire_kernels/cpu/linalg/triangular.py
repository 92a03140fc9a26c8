"""Plans csrc/kernels/linalg/triangular.c."""

import math

import numpy as np

from opwire import prims
from opwire.prims.layout import Layout
from opwire_kernels.arrays import Array
from opwire_kernels.blas_layouts import INT_LIMIT, blas_form
from opwire_kernels.cpu.native import GRAIN, THREADS, Constants, ceil_div, launch, share
from opwire_kernels.cpu.nests import nest
from opwire_kernels.cpu.openblas import cblas_address
from opwire_kernels.cpu.products.blas import LONGEST_CALL
from opwire_kernels.cpu.products.contraction import TERMS_PER_ELEMENT
from opwire_kernels.cpu.products.matrices import leading_axes
from opwire_kernels.cpu.staging import plain, staged
from opwire_kernels.table import Plan, tuned

# Each strip of columns reads the whole triangle again.
_LEAST_STRIP = 256


@tuned(prims.solve_triangular)
def _solve(x1: Layout, x2: Layout, *, out: Layout, upper: bool, unit: bool) -> Plan | None:
    a, result = plain(x1, keeps_strides=blas_form(x1) is not None), plain(out)
    (rows, columns), form = out.shape[-2:], blas_form(a)
    batch = nest(out.shape[:-2], [leading_axes(a), leading_axes(result)])
    if not (batch and form) or max(rows, columns) >= INT_LIMIT:
        return None
    cost = rows * rows * columns // TERMS_PER_ELEMENT + (rows + columns) * rows + 64
    chunk, tasks = share(batch.size, cost)
    cuts = max(1, min(THREADS // math.gcd(THREADS, tasks), cost // (2 * GRAIN)))
    strip = ceil_div(columns, 16 * cuts) * 16
    if cost > LONGEST_CALL:
        strip = min(strip, max(columns * LONGEST_CALL // cost // 16 * 16, _LEAST_STRIP))
    substitute = launch(
        "solve_triangular",
        tasks * ceil_div(columns, strip),
        cost * batch.size,
        trsm=cblas_address("trsm", a.dtype),
        trsv=cblas_address("trsv", a.dtype),
        type=Constants("triangular").of(f"of_{a.dtype.name}"),
        itemsize=a.dtype.itemsize,
        rows=rows,
        columns=columns,
        strip=strip,
        chunk=chunk,
        upper=upper,
        unit=unit,
        transposed=form[0],
        leading=form[1],
        batch=batch.packed,
    )

    def run(a: Array, b: Array, *, out: Array) -> None:
        np.copyto(out, b)
        substitute(a, out)

    return staged(Plan(run), (x1, x2, out), (a, plain(x2, keeps_strides=True), result))
