"""Factorisations by single-threaded LAPACK, with a stack's matrices shared among threads.

NumPy's threads meet at every column of a factorisation, which on a busy machine takes far longer
than the arithmetic. They are left only the matrices that are large enough to gain by them, and for
which NumPy lets go of the GIL.
"""

import ctypes
import math
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire.prims.dtypes import DType, real_part
from opwire.prims.layout import Layout, Shape, dense
from opwire_kernels.arrays import Array, outputs_of, store
from opwire_kernels.cpu.helpers import for_each
from opwire_kernels.cpu.native import THREADS
from opwire_kernels.cpu.openblas import OPENBLAS, PREFIXES
from opwire_kernels.reference.linalg import checked_rtol, finite_values
from opwire_kernels.reference.long_factorizations import is_long
from opwire_kernels.reference.stoppable import matrix_product
from opwire_kernels.table import REFERENCE, Plan, tuned

# Of a matrix's shorter side. Under the first, NumPy's loop over a stack is quicker. From the second
# on, single precision is factorised as it is, and no longer in double.
LEAST_SIDE, LARGE_SIDE = 32, 256
# NumPy's LU starts no threads for a smaller side, and so keeps those matrices too.
_LEAST_LU_SIDE, _BY_LU = 100, (prims.solve, prims.inv, prims.det, prims.slogdet)
# NumPy keeps the GIL through a call with so few results, and others notice from this much work on.
_MOST_RESULTS_WITH_GIL, _NOTICEABLE_WORK = 500, 2**21
# Refinement multiplies by the matrix a few times, so it pays with this many rows to a column.
_ROWS_TO_REFINE = 16
# Of a refined solution, in each row, as a share of the terms that add up to it.
_MOST_RESIDUAL = 1e-12
_COLUMN_MAJOR, _NO_MEMORY, _MOST_ELEMENTS = 102, -1010, 2**27
_COMPLEX_NAMES = {"syevd": "heevd", "orgqr": "ungqr", "sgesv": "cgesv"}


def _lapack(name: str, dtype: DType, *arguments: Array | int | bytes) -> bool:
    """Whether it succeeded. A matrix is column-major, and is followed by its leading dimension."""
    passed: list[Any] = []
    for x in arguments:
        if isinstance(x, np.ndarray):
            passed += [ctypes.c_void_p(x.ctypes.data), len(x)][: x.ndim]
        else:
            passed.append(ctypes.c_char(x) if isinstance(x, bytes) else x)
    name = _COMPLEX_NAMES.get(name, name) if dtype in dtypes.COMPLEX else name
    function = getattr(OPENBLAS, f"scipy_LAPACKE_{PREFIXES[dtype]}{name}")
    if (info := function(_COLUMN_MAJOR, *passed)) == _NO_MEMORY:
        raise MemoryError
    return not info


def _matrix(shape: Shape, dtype: DType) -> Array:
    return np.empty(shape, dtype, "F")


def _doubled(dtype: DType) -> DType:
    return dtypes.promote_types(dtype, dtypes.float64)


def _refined(x1: Array, x2: Array, wide: DType) -> Array | None:
    """A solution from factors in single precision, if it is as good as one from double."""
    a, b, solution = x1.astype(wide, "F"), x2.astype(wide, "F"), _matrix(x2.shape, wide)
    pivots, rounds = np.empty(len(a), np.intc), np.empty(1, np.intc)
    if not _lapack("sgesv", wide, *b.shape, a, pivots, b, solution, rounds):
        return None
    if rounds[0] < 0:  # it gave up, and left the factors in double precision in `a`
        return solution
    # LAPACK measures the residual against the largest row, and lets a NaN pass.
    residual = abs(matrix_product(a, solution) - b)
    sizes = matrix_product(np.abs(a, out=a).real, abs(solution))
    return solution if (residual < _MOST_RESIDUAL * sizes).all() else None


def _solve(x1: Array, x2: Array, *, dtype: DType) -> list[Array]:
    """Always as accurate as in double precision."""
    wide, (rows, columns) = _doubled(dtype), x2.shape
    refines = dtype is not wide and columns * _ROWS_TO_REFINE <= rows
    if refines and (solution := _refined(x1, x2, wide)) is not None:
        return [solution]
    a, b, pivots = x1.astype(wide, "F"), x2.astype(wide, "F"), np.empty(rows, np.intc)
    if not _lapack("gesv", wide, rows, columns, a, pivots, b):
        raise np.linalg.LinAlgError("Singular matrix")
    return [b]


def _inv(x: Array, *, dtype: DType) -> list[Array]:
    return _solve(x, np.eye(len(x), order="F"), dtype=dtype)


def _slogdet(x: Array, *, dtype: DType) -> list[Array]:
    a, pivots = x.astype(dtype, "F"), np.empty(len(x), np.intc)
    regular, wide = _lapack("getrf", dtype, *a.shape, a, pivots), _doubled(dtype)
    diagonal = a.diagonal().astype(wide)
    sizes = abs(diagonal)
    # A pivot may have overflowed, and OpenBLAS does not divide by a subnormal one.
    if dtype is not wide and not np.finfo(dtype).tiny <= sizes.min() <= sizes.max() < np.inf:
        return _slogdet(x, dtype=wide)
    if not regular:
        return [np.array(0.0), np.array(-np.inf)]
    swaps = np.count_nonzero(pivots != np.arange(1, len(x) + 1))
    return [(-1) ** swaps * np.sign(diagonal).prod(), np.log(sizes).sum()]


def _det(x: Array, *, dtype: DType) -> list[Array]:
    sign, logarithm = _slogdet(x, dtype=dtype)
    return [sign * np.exp(logarithm)]


def _eigh(x: Array, *, dtype: DType, vectors: bool) -> list[Array]:
    a, values = finite_values(np.tril(x)).astype(dtype, "F"), np.empty(len(x), real_part(dtype))
    if not _lapack("syevd", dtype, b"V" if vectors else b"N", b"L", len(a), a, values):
        raise np.linalg.LinAlgError("Eigenvalues did not converge")
    return [values, a][: 1 + vectors]


def _eigvals(x: Array, *, dtype: DType, **_: object) -> list[Array]:
    """Always in double precision, since eigenvalues can be very sensitive."""
    wide, parts = _doubled(dtype), 1 if dtype in dtypes.COMPLEX else 2
    a, values = finite_values(x).astype(wide, "F"), np.empty((parts, len(x)), wide)
    unused = _matrix((1, 1), wide)
    if not _lapack("geev", wide, b"N", b"N", len(a), a, *values, unused, unused):
        raise np.linalg.LinAlgError("Eigenvalues did not converge")
    return [values[0] if parts == 1 else values[0] + 1j * values[1]]


def _qr(x: Array, *, dtype: DType, mode: prims.QrMode) -> list[Array]:
    (rows, columns), count = x.shape, min(x.shape)
    inner = rows if mode == "complete" else count
    a, factors = np.zeros((rows, max(columns, inner)), dtype, "F"), np.empty(count, dtype)
    a[:, :columns] = x
    _lapack("geqrf", dtype, rows, columns, a, factors)
    triangle = np.triu(a[:inner, :columns])
    _lapack("orgqr", dtype, rows, inner, count, a, factors)
    return [a[:, :inner], triangle]


def _svd(x: Array, *, dtype: DType, mode: prims.SvdMode) -> list[Array]:
    (rows, columns), count = x.shape, min(x.shape)
    jobs = {"values": (b"N", 1, 1), "reduced": (b"S", count, count), "full": (b"A", rows, columns)}
    job, left, right = jobs[mode]
    a, values = finite_values(x).astype(dtype, "F"), np.empty(count, real_part(dtype))
    u, vh = _matrix((rows, left), dtype), _matrix((right, columns), dtype)
    if not _lapack("gesdd", dtype, job, rows, columns, a, values, u, vh):
        raise np.linalg.LinAlgError("SVD did not converge")
    return [values] if mode == "values" else [u, values, vh]


def _pinv(x: Array, rtol: Array, *, dtype: DType) -> list[Array]:
    u, values, vh = _svd(x, dtype=_doubled(dtype), mode="reduced")
    rank = np.count_nonzero(values > checked_rtol(rtol) * values[0])
    return [matrix_product(u[:, :rank] / values[:rank], vh[:rank]).conj().T]


def _numpy_would_stall(primitive: Primitive, x: Layout, attrs: dict[str, Any]) -> bool:
    if primitive is prims.qr:
        name = "qr"
    elif primitive is prims.svd and attrs["mode"] == "values":
        name = "svdvals"
    elif primitive is prims.eig and not attrs["vectors"]:
        name = "eigvals"
    else:
        return False
    side, matrix = min(x.shape[-2:]), dense(x.dtype, x.shape[-2:])
    is_noticeable = side <= _MOST_RESULTS_WITH_GIL and matrix.size * side >= _NOTICEABLE_WORK
    return is_noticeable and not is_long(matrix, name=name)


def _is_quicker_here(primitive: Primitive, x: Layout, dtype: DType) -> bool:
    side, least = min(x.shape[-2:]), _LEAST_LU_SIDE if primitive in _BY_LU else LEAST_SIDE
    # Single precision is worth a second thread.
    threads = math.prod(x.shape[:-2]) * (1 if dtype is _doubled(dtype) else 2)
    return (
        primitive is not prims.eig and side >= least and (side < LARGE_SIDE or threads >= THREADS)
    )


def _plan(
    primitive: Primitive,
    factorise: Callable[..., list[Array]],
    *inputs: Layout,
    out: Layout | tuple[Layout, ...],
    **attrs: Any,
) -> Plan | None:
    x, stack, side = inputs[0], inputs[0].shape[:-2], min(inputs[0].shape[-2:])
    operands = (*inputs, *outputs_of(out))
    if any(other.shape[:-2] != stack for other in inputs):
        return None
    if max(other.size for other in operands) > _MOST_ELEMENTS * math.prod(stack):
        return None  # LAPACK would count its work space past 32 bits
    dtype = _doubled(x.dtype) if side < LARGE_SIDE else dtypes.accumulator(x.dtype)
    if not (_is_quicker_here(primitive, x, dtype) or _numpy_would_stall(primitive, x, attrs)):
        return None

    def run(*arrays: Array, out: Array | tuple[Array, ...]) -> None:
        def one(place: Shape) -> None:
            key: Any = (*place, ...)
            results = factorise(*(array[key] for array in arrays), dtype=dtype, **attrs)
            for target, result in zip(outputs_of(out), results, strict=True):
                store(target[key], result)

        if stack:
            for_each(product(*map(range, stack)), one)
        else:
            one(())

    reference = REFERENCE[primitive](*inputs, out=out, **attrs)
    return reference and reference._replace(run=run)


_FACTORISATIONS: dict[Primitive, Callable[..., list[Array]]] = {
    prims.solve: _solve, prims.inv: _inv, prims.det: _det, prims.slogdet: _slogdet,
    prims.eigh: _eigh, prims.eig: _eigvals, prims.qr: _qr, prims.svd: _svd, prims.pinv: _pinv,
}  # fmt: skip
for _primitive, _factorise in _FACTORISATIONS.items():
    tuned(_primitive)(partial(_plan, _primitive, _factorise))
