"""Factorisations, solvers and Fourier transforms."""

from functools import partial
from typing import Any

import torch

import opwire.array_api as xp
from opwire import linalg, prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_dtype, require_same_dtype
from opwire.prims.fft import OPPOSITE_NORM
from opwire.prims.layout import Shape
from opwire.torch.aten.gradients import differentiated, is_fake
from opwire.torch.aten.table import aten, composite, lowering

# How PyTorch numbers the scalings, under the names that a forward transform gives them.
_NORMS = ("backward", "ortho", "forward")


def adjoint(x: Tensor) -> Tensor:
    return xp.conj(x.mT) if x.dtype in dtypes.COMPLEX else x.mT


def _no_failures(x: Tensor) -> Tensor:
    """LAPACK's `info`. A matrix that cannot be factored raises instead."""
    return xp.zeros(x.shape[:-2], dtype=dtypes.int32, device=x.device)


def _identity(x: Tensor) -> Tensor:
    return xp.eye(x.shape[-1], dtype=x.dtype, device=x.device)


def _solve(a: Tensor, b: Tensor, left: bool = True) -> Tensor:
    require_same_dtype(A=a.layout.spec, B=b.layout.spec)
    return bind(prims.solve, a, b) if left else bind(prims.solve, a.mT, b.mT).mT


# PyTorch's own forms of these three would also return an LU factorisation, for their derivatives.


@composite("linalg_det")
def _det(a: torch.Tensor) -> Any:
    if is_fake(a):
        return aten.linalg_det.default.decompose(a)
    return differentiated(partial(bind, prims.det), a)


@composite("linalg_slogdet")
def _slogdet(a: torch.Tensor) -> Any:
    if is_fake(a):
        return aten.linalg_slogdet.default.decompose(a)
    return differentiated(lambda a: tuple(xp.dispatch.bind_all(prims.slogdet, [a], {})), a)


@composite("linalg_solve_ex")
def _solve_ex(a: torch.Tensor, b: torch.Tensor, *, left: bool = True, **_: Any) -> Any:
    if is_fake(a):
        return aten.linalg_solve_ex.default.decompose(a, b, left=left)
    vectors = b.ndim == 1 or b.shape == a.shape[:-1]
    x = differentiated(partial(_solve, left=left), a, b[..., None] if vectors else b)
    return x[..., 0] if vectors else x, a.new_zeros(a.shape[:-2], dtype=torch.int32)


@lowering("linalg_inv_ex")
def _inv(a: Tensor, *, check_errors: bool = False) -> Any:
    return linalg.inv(a), _no_failures(a)


@lowering("cholesky")
def _cholesky(a: Tensor, upper: bool = False) -> Tensor:
    return linalg.cholesky(a, upper=upper)


@lowering("linalg_cholesky_ex")
def _cholesky_ex(a: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
    return _cholesky(a, upper), _no_failures(a)


def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not left:
        return solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    require_same_dtype(A=a.layout.spec, B=b.layout.spec)
    return bind(prims.solve_triangular, a, b, upper=upper, unit=unitriangular)


@lowering("linalg_solve_triangular")
def _solve_in_dtype_of_a(a: Tensor, b: Tensor, **options: bool) -> Tensor:
    """As on the CPU. Under autocast, the gradient of an LU factorisation has a 16-bit `b`."""
    return solve_triangular(a, cast(b, a.dtype) if b.dtype in dtypes.HALF else b, **options)


@lowering("triangular_solve")
def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unit: bool = False
) -> Any:
    x = solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unit)
    return x, xp.broadcast_to(a, (*x.shape[:-2], *a.shape[-2:]))


@lowering("_cholesky_solve_helper")
def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = adjoint(factor) if upper else factor
    return solve_triangular(adjoint(lower), solve_triangular(lower, b, upper=False), upper=True)


@lowering("cholesky_inverse")
def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    pivots = linalg.diagonal(factor)[..., None, None]
    ones = _solve(pivots, pivots)[..., 0]  # raises for a zero, which substitution would not
    return _cholesky_solve(_identity(factor) * ones, factor, upper)


@lowering("_linalg_eigh")
def _eigh(a: Tensor, triangle: str = "L", vectors: bool = True) -> Any:
    triangle = triangle.upper()
    return tuple(linalg.eigh(a, triangle)) if vectors else (linalg.eigvalsh(a, triangle), None)


lowering("linalg_eig")(lambda a: tuple(linalg.eig(a)))
lowering("_linalg_eigvals")(linalg.eigvals)


@lowering("_linalg_svd")
def _svd(a: Tensor, full: bool = False, vectors: bool = True, *, driver: Any = None) -> Any:
    require_dtype("A", a.layout.spec, dtypes.INEXACT)
    return tuple(linalg.svd(a, full)) if vectors else (None, linalg.svdvals(a), None)


@lowering("linalg_qr")
def _qr(a: Tensor, mode: str = "reduced") -> Any:
    return (None, linalg.qr(a).R) if mode == "r" else tuple(linalg.qr(a, mode))


@lowering("linalg_cross")
def _cross(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    return linalg.cross(x, y, axis=dim % x.ndim - x.ndim)


@lowering("linalg_matrix_exp")
def _matrix_exp(a: Tensor) -> Tensor:
    """Taylor's series of a matrix halved until it is small, then squared as many times."""
    require_dtype("A", a.layout.spec, dtypes.INEXACT)
    prims.require_square("A", a.layout.spec)
    if not a.size:
        return a
    wide = cast(a, dtypes.promote_types(a.dtype, dtypes.float64))
    norms = xp.max(xp.sum(abs(wide), -2, keepdims=True), -1, keepdims=True)
    halvings = xp.where(xp.isfinite(norms), xp.maximum(xp.ceil(xp.log2(norms)), 0), 0)
    small, result = wide * 0.5**halvings, _identity(wide)
    for term in range(18, 0, -1):
        result = _identity(wide) + small @ result / term
    for done in range(int(xp.max(halvings))):
        result = xp.where(halvings > done, result @ result, result)
    return cast(result, a.dtype)


@lowering("_fft_c2c")
def _fft(x: Tensor, axes: Shape, scaling: int, forward: bool) -> Tensor:
    norm = _NORMS[scaling] if forward else OPPOSITE_NORM[_NORMS[scaling]]
    return bind(prims.fft, x, axes=axes, inverse=not forward, norm=norm) if axes else x


@lowering("_fft_r2c")
def _rfft(x: Tensor, axes: Shape, scaling: int, onesided: bool) -> Tensor:
    if onesided:
        return bind(prims.rfft, x, axes=axes, norm=_NORMS[scaling])
    return _fft(x, axes, scaling, True)


@lowering("_fft_c2r")
def _irfft(x: Tensor, axes: Shape, scaling: int, length: int) -> Tensor:
    x = xp.views.sliced(x, axes[-1], 0, length // 2 + 1)
    return bind(prims.irfft, x, axes=axes, length=length, norm=OPPOSITE_NORM[_NORMS[scaling]])
