"""Factorisations and inverses. Each works on the last two axes of a stack of matrices."""

from typing import Literal, TypeAlias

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
from opwire.prims.layout import Shape, Spec

QrMode: TypeAlias = Literal["reduced", "complete"]
SvdMode: TypeAlias = Literal["values", "reduced", "full"]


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


@primitive
def solve(x1: Spec, x2: Spec) -> Spec:
    """The matrices y for which x1 @ y is x2, with the leading axes broadcast."""
    require_same_dtype(x1=x1, x2=x2)
    stack, rows, columns = _matrices(x2, "x2")
    stack = broadcast_shapes(_squares(x1, "x1"), stack)
    if rows != x1.shape[-1]:
        raise ValueError(f"x2 has {rows} rows; expected {x1.shape[-1]}, as x1 has")
    return Spec(x1.dtype, (*stack, rows, columns))


@primitive
def inv(x: Spec) -> Spec:
    """The inverse."""
    _squares(x)
    return x


@primitive
def pinv(x: Spec, rtol: Spec) -> Spec:
    """The pseudo-inverse, without the singular values up to `rtol` times the largest."""
    stack, rows, columns = _matrices(x)
    require_dtype("rtol", rtol, frozenset({dtypes.float64}))
    require_shape("rtol", rtol, stack)
    return Spec(x.dtype, (*stack, columns, rows))


@primitive
def cholesky(x: Spec) -> Spec:
    """The lower-triangular L for which L @ Lᴴ has the lower triangle of `x`."""
    _squares(x)
    return x


@primitive
def det(x: Spec) -> Spec:
    """The determinant."""
    return Spec(x.dtype, _squares(x))


@primitive
def adjugate(x: Spec) -> Spec:
    """det(x) · inv(x), which a singular matrix has too. It is the derivative of `det`."""
    _squares(x)
    return x


@primitive
def slogdet(x: Spec) -> tuple[Spec, ...]:
    """The sign of the determinant, and the logarithm of its magnitude."""
    stack = _squares(x)
    return Spec(x.dtype, stack), Spec(real_part(x.dtype), stack)


@primitive
def eigh(x: Spec, *, vectors: bool) -> tuple[Spec, ...]:
    """Ascending eigenvalues, then any eigenvectors, going by the lower triangle of `x`."""
    _squares(x)
    return (Spec(real_part(x.dtype), x.shape[:-1]), x)[: 1 + vectors]


@primitive
def eig(x: Spec, *, vectors: bool) -> tuple[Spec, ...]:
    """Eigenvalues, then any eigenvectors. They are always complex."""
    _squares(x)
    dtype = dtypes.promote_types(x.dtype, dtypes.complex64)
    return (Spec(dtype, x.shape[:-1]), Spec(dtype, x.shape))[: 1 + vectors]


@primitive
def qr(x: Spec, *, mode: QrMode) -> tuple[Spec, ...]:
    """Q with orthonormal columns, and upper-triangular R."""
    stack, rows, columns = _matrices(x)
    inner = rows if mode == "complete" else min(rows, columns)
    return Spec(x.dtype, (*stack, rows, inner)), Spec(x.dtype, (*stack, inner, columns))


@primitive
def svd(x: Spec, *, mode: SvdMode) -> tuple[Spec, ...]:
    """The descending singular values alone, or between U and Vᴴ."""
    stack, rows, columns = _matrices(x)
    count = min(rows, columns)
    values = Spec(real_part(x.dtype), (*stack, count))
    if mode == "values":
        return (values,)
    left, right = (rows, columns) if mode == "full" else (count, count)
    return Spec(x.dtype, (*stack, rows, left)), values, Spec(x.dtype, (*stack, right, columns))
