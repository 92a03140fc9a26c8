"""Plans csrc/kernels/matmul.c, which calls OpenBLAS on tiles."""

import ctypes
import importlib.util
import math
from pathlib import Path

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout, dense, strided
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.convolution import TERMS_PER_ELEMENT, plan_grouped
from opwire_kernels.cpu.native import GRAIN, THREADS, ceil_div, launch, share
from opwire_kernels.cpu.nests import nest
from opwire_kernels.cpu.pairs import can_pair
from opwire_kernels.cpu.staging import plain, staged
from opwire_kernels.table import Plan, tuned

_INT_LIMIT = 2**31
_LEAST_PAIRED = 16


def _load_openblas() -> ctypes.CDLL:
    """A copy of our own, so that keeping it to one thread leaves NumPy's as the user set it.

    Importing its package would also put its symbols in front of SciPy's.
    """
    package = importlib.util.find_spec("scipy_openblas32")
    assert package is not None and package.origin is not None
    library = ctypes.CDLL(str(next(Path(package.origin).parent.glob("lib/libscipy_openblas*"))))
    library.scipy_openblas_set_num_threads(1)
    return library


_openblas = _load_openblas()


def blas_address(function: str) -> int | None:
    return ctypes.cast(_openblas[f"scipy_cblas_{function}"], ctypes.c_void_p).value


def _blas_form(matrix: Layout) -> tuple[bool, int] | None:
    """Whether BLAS reads the last two axes transposed, and their leading dimension."""
    (rows, columns), (row_step, column_step) = matrix.shape[-2:], matrix.strides[-2:]
    for transposed, lines, length, between, within in (
        (False, rows, columns, row_step, column_step),
        (True, columns, rows, column_step, row_step),
    ):
        leading = between if lines > 1 else length
        if (within == 1 or length == 1) and length <= leading < _INT_LIMIT:
            return transposed, leading
    return None


def _leading_axes(matrices: Layout) -> Layout:
    return strided(matrices.dtype, matrices.shape[:-2], matrices.strides[:-2])


def _plan(a: Layout, b: Layout, out: Layout) -> Plan | None:
    if math.prod(b.shape[:-2]) == 1:  # one tall product is faster than many short ones
        tall = a.reshaped((a.size // a.shape[-1], a.shape[-1]))
        if tall and _blas_form(tall):
            a, b = tall, strided(b.dtype, b.shape[-2:], b.strides[-2:])
            out = dense(out.dtype, (a.shape[0], b.shape[1]))
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    batch = nest(out.shape[:-2], [_leading_axes(x) for x in (a, b, out)])
    a_form, b_form = _blas_form(a), _blas_form(b)
    if not (batch and a_form and b_form) or max(rows, columns, depth) >= _INT_LIMIT:
        return None
    cost = rows * columns * depth // TERMS_PER_ELEMENT + (rows + columns) * depth + 64
    chunk, tasks = share(batch.size, cost)
    # Each tile packs the operand that is not cut, so there are no more than the threads need.
    cuts = max(1, min(THREADS // math.gcd(THREADS, tasks), cost // (2 * GRAIN)))
    tile = [rows, columns]
    if tasks < 4 * THREADS:
        tile[columns > rows] = ceil_div(max(tile), 16 * cuts) * 16
    prefix = "s" if out.dtype is dtypes.float32 else "d"
    run = launch(
        f"matmul_{out.dtype}",
        tasks * ceil_div(rows, tile[0]) * ceil_div(columns, tile[1]),
        cost * batch.size,
        gemm=blas_address(f"{prefix}gemm"),
        gemv=blas_address(f"{prefix}gemv"),
        rows=rows,
        columns=columns,
        depth=depth,
        tile_rows=tile[0],
        tile_columns=tile[1],
        chunk=chunk,
        a_transposed=a_form[0],
        a_leading=a_form[1],
        b_transposed=b_form[0],
        b_leading=b_form[1],
        batch=batch.packed,
    )
    return Plan(run)


def _by_pairs(a: Layout, b: Layout, out: Layout) -> Plan | None:
    """BLAS has no bfloat16. One product is a convolution of `b` by the rows of `a`, though."""
    depth, columns = b.shape[-2:]
    rows = a.size // depth
    if b.size > depth * columns or min(rows, columns) < _LEAST_PAIRED or not out.contiguous:
        return None
    image, filters = b.reshaped((1, depth, columns)), a.reshaped((1, rows, depth, 1))
    result = dense(out.dtype, (1, rows, columns))
    geometry = {"stride": (1,), "padding": ((0, 0),), "dilation": (1,)}
    if not (image and filters and (plan := plan_grouped(image, filters, out=result, **geometry))):
        return None

    def run(a: Array, b: Array, *, out: Array, scratch: Array) -> None:
        operands = b.reshape(image.shape), a.reshape(filters.shape)
        plan.run(*operands, out=out.reshape(result.shape), scratch=scratch)

    return plan._replace(run=run)


@tuned(prims.matmul)
def _matmul(x1: Layout, x2: Layout, *, out: Layout) -> Plan | None:
    if out.dtype not in dtypes.FLOATING:
        return None
    if can_pair((x1, x1.ndim - 1)) and (plan := _by_pairs(x1, x2, out)):
        return plan
    a, b = (plain(x, keeps_strides=_blas_form(x) is not None) for x in (x1, x2))
    plan = _plan(a, b, plain(out))
    return plan and staged(plan, (x1, x2, out), (a, b, plain(out)))
