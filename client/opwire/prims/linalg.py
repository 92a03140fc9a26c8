"""Factorisations, solvers and inverses, on the last two axes of a stack of matrices."""

import math
from typing import Any, Literal, TypeAlias

from opwire.prims import dtypes
from opwire.prims.core import (
    broadcast_shapes,
    primitive,
    require_dtype,
    require_rank,
    require_same_dtype,
    require_shape,
)
from opwire.prims.dtypes import real_part
from opwire.prims.layout import Layout, Shape, Spec
from opwire.prims.work import PER_ELEMENT, PER_STEP

QrMode: TypeAlias = Literal["reduced", "complete"]
SvdMode: TypeAlias = Literal["values", "reduced", "full"]

# What LAPACK takes for a matrix, however small.
_PER_MATRIX = 256


def _matrices(x: Spec, name: str = "x") -> tuple[Shape, int, int]:
    require_dtype(name, x, dtypes.INEXACT)
    require_rank(name, x, 2)
    return x.shape[:-2], x.shape[-2], x.shape[-1]


def require_square(name: str, x: Spec) -> None:
    require_rank(name, x, 2)
    if x.shape[-2] != x.shape[-1]:
        raise ValueError(f"{name} has shape {x.shape}; expected square matrices")


def _squares(x: Spec, name: str = "x") -> Shape:
    require_square(name, x)
    return _matrices(x, name)[0]


def _direct_work(x: Layout, *_: Layout, **__: Any) -> int:
    matrices = math.prod(x.shape[:-2]) if x.size else 0
    return x.size * (min(x.shape[-2:]) + PER_ELEMENT) + _PER_MATRIX * matrices


def _iterative_work(x: Layout, *_: Layout, **__: Any) -> int:
    return 32 * _direct_work(x)


def _full_factors_work(x: Layout, *, out: Layout | tuple[Layout, ...], **_: Any) -> int:
    factors = sum(factor.size for factor in out) if isinstance(out, tuple) else 0
    return _iterative_work(x) + factors * min(x.shape[-2:])


@primitive(work=lambda x1, x2, *, out: _direct_work(x1) + out.size * x1.shape[-1])
def solve(x1: Spec, x2: Spec) -> Spec:
    """The matrices y for which x1 @ y is x2, with the leading axes broadcast."""
    require_same_dtype(x1=x1, x2=x2)
    stack, rows, columns = _matrices(x2, "x2")
    stack = broadcast_shapes(_squares(x1, "x1"), stack)
    if rows != x1.shape[-1]:
        raise ValueError(f"x2 has {rows} rows; expected {x1.shape[-1]}, as x1 has")
    return Spec(x1.dtype, (*stack, rows, columns))


@primitive(work=_direct_work)
def inv(x: Spec) -> Spec:
    """The inverse."""
    _squares(x)
    return x


@primitive(work=_iterative_work)
def pinv(x: Spec, rtol: Spec) -> Spec:
    """The pseudo-inverse, without the singular values up to `rtol` times the largest."""
    stack, rows, columns = _matrices(x)
    require_dtype("rtol", rtol, frozenset({dtypes.float64}))
    require_shape("rtol", rtol, stack)
    return Spec(x.dtype, (*stack, columns, rows))


@primitive(work=_direct_work)
def cholesky(x: Spec) -> Spec:
    """The lower-triangular L for which L @ Lᴴ has the lower triangle of `x`."""
    _squares(x)
    return x


@primitive(work=_direct_work)
def det(x: Spec) -> Spec:
    """The determinant."""
    return Spec(x.dtype, _squares(x))


@primitive(work=_iterative_work)
def adjugate(x: Spec) -> Spec:
    """det(x) · inv(x), which a singular matrix has too. It is the derivative of `det`."""
    _squares(x)
    return x


@primitive(work=_direct_work)
def slogdet(x: Spec) -> tuple[Spec, ...]:
    """The sign of the determinant, and the logarithm of its magnitude."""
    stack = _squares(x)
    return Spec(x.dtype, stack), Spec(real_part(x.dtype), stack)


@primitive(work=_iterative_work)
def eigh(x: Spec, *, vectors: bool) -> tuple[Spec, ...]:
    """Ascending eigenvalues, then any eigenvectors, going by the lower triangle of `x`."""
    _squares(x)
    return (Spec(real_part(x.dtype), x.shape[:-1]), x)[: 1 + vectors]


@primitive(work=_iterative_work)
def eig(x: Spec, *, vectors: bool) -> tuple[Spec, ...]:
    """Eigenvalues, then any eigenvectors. They are always complex."""
    _squares(x)
    dtype = dtypes.promote_types(x.dtype, dtypes.complex64)
    return (Spec(dtype, x.shape[:-1]), Spec(dtype, x.shape))[: 1 + vectors]


@primitive(work=_full_factors_work)
def qr(x: Spec, *, mode: QrMode) -> tuple[Spec, ...]:
    """Q with orthonormal columns, and upper-triangular R."""
    stack, rows, columns = _matrices(x)
    inner = rows if mode == "complete" else min(rows, columns)
    return Spec(x.dtype, (*stack, rows, inner)), Spec(x.dtype, (*stack, inner, columns))


@primitive(work=_full_factors_work)
def svd(x: Spec, *, mode: SvdMode) -> tuple[Spec, ...]:
    """The descending singular values alone, or between U and Vᴴ."""
    stack, rows, columns = _matrices(x)
    count = min(rows, columns)
    values = Spec(real_part(x.dtype), (*stack, count))
    if mode == "values":
        return (values,)
    left, right = (rows, columns) if mode == "full" else (count, count)
    return Spec(x.dtype, (*stack, rows, left)), values, Spec(x.dtype, (*stack, right, columns))


@primitive(work=lambda x1, x2, *, out, **_: out.size * x1.shape[-1])
def solve_triangular(x1: Spec, x2: Spec, *, upper: bool, unit: bool) -> Spec:
    """As `solve`, reading one triangle of `x1`, whose diagonal counts as ones if `unit`.

    A zero on the diagonal gives infinities or NaN.
    """
    return solve.infer([x1, x2], {})[0]


@primitive(work=_direct_work)
def lu(x: Spec) -> tuple[Spec, ...]:
    """U with L below its diagonal, and the row, from 1, that each row in turn was swapped with."""
    stack, rows, columns = _matrices(x)
    return x, Spec(dtypes.int32, (*stack, min(rows, columns)))


@primitive(work=lambda pivots, *, out, **_: PER_ELEMENT * out.size + PER_STEP * pivots.shape[-1])
def pivoted_order(pivots: Spec, *, rows: int) -> Spec:
    """The order in which the swaps of `lu` leave that many rows."""
    require_dtype("pivots", pivots, frozenset({dtypes.int32}))
    require_rank("pivots", pivots, 1)
    if rows < pivots.shape[-1]:
        raise ValueError(f"pivots has shape {pivots.shape}; expected at most {rows} for a matrix")
    return Spec(dtypes.int64, (*pivots.shape[:-1], rows))


@primitive(work=_iterative_work)
def householder(x: Spec) -> tuple[Spec, ...]:
    """`qr`'s R with the reflectors that make Q below its diagonal, and the reflectors' scales."""
    stack, rows, columns = _matrices(x)
    return x, Spec(x.dtype, (*stack, min(rows, columns)))
