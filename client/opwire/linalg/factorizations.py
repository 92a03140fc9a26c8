"""Factorisations, eigenvalues and determinants. Integers become float64."""

from typing import NamedTuple

from opwire import prims
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind, bind_all
from opwire.array_api.functions.products import adjoint
from opwire.array_api.promotion import floating
from opwire.array_api.tensor import Tensor

__all__ = [
    "cholesky",
    "det",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "qr",
    "slogdet",
    "svd",
    "svdvals",
]


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _in_lower_triangle(x: Tensor, triangle: str) -> Tensor:
    if triangle not in ("L", "U", "l", "u"):
        raise ValueError(f"UPLO is {triangle!r}; expected 'L' or 'U'")
    return floating(x) if triangle in "Ll" else adjoint(floating(x))


@api("linalg")
def cholesky(x: Tensor, /, *, upper: bool = False) -> Tensor:
    """The lower L with L @ Lᴴ = x, or the upper U with Uᴴ @ U = x. Reads only that triangle."""
    x = floating(x)
    return bind(prims.cholesky, x.mT).mT if upper else bind(prims.cholesky, x)


@api("linalg")
def det(x: Tensor, /) -> Tensor:
    """The determinant."""
    return bind(prims.det, floating(x))


@api("linalg")
def slogdet(x: Tensor, /) -> SlogdetResult:
    """The determinant's sign and the logarithm of its magnitude, which does not overflow."""
    return SlogdetResult(*bind_all(prims.slogdet, [floating(x)], {}))


@api("linalg")
def eigh(x: Tensor, /, UPLO: str = "L") -> EigResult:  # noqa: N803
    """Ascending eigenvalues and eigenvector columns of a Hermitian matrix, from one triangle."""
    return EigResult(*bind_all(prims.eigh, [_in_lower_triangle(x, UPLO)], {"vectors": True}))


@api("linalg")
def eigvalsh(x: Tensor, /, UPLO: str = "L") -> Tensor:  # noqa: N803
    """The eigenvalues that `eigh` gives."""
    return bind(prims.eigh, _in_lower_triangle(x, UPLO), vectors=False)


@api("linalg")
def eig(x: Tensor, /) -> EigResult:
    """Eigenvalues and unit eigenvector columns, complex and in no set order."""
    return EigResult(*bind_all(prims.eig, [floating(x)], {"vectors": True}))


@api("linalg")
def eigvals(x: Tensor, /) -> Tensor:
    """The eigenvalues, complex and in no set order."""
    return bind(prims.eig, floating(x), vectors=False)


@api("linalg")
def qr(x: Tensor, /, mode: str = "reduced") -> QRResult:
    """Q with orthonormal columns and upper-triangular R. With mode "complete", Q is square."""
    if mode not in ("reduced", "complete"):
        raise ValueError(f"mode is {mode!r}; expected 'reduced' or 'complete'")
    return QRResult(*bind_all(prims.qr, [floating(x)], {"mode": mode}))


@api("linalg")
def svd(x: Tensor, /, full_matrices: bool = True) -> SVDResult:
    """U, the descending singular values and Vᴴ. With `full_matrices`, U and Vᴴ are square."""
    mode = "full" if full_matrices else "reduced"
    return SVDResult(*bind_all(prims.svd, [floating(x)], {"mode": mode}))


@api("linalg")
def svdvals(x: Tensor, /) -> Tensor:
    """The descending singular values."""
    return bind(prims.svd, floating(x), mode="values")
