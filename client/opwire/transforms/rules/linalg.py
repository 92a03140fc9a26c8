"""Where two eigenvalues or singular values meet, the vectors' tangents are infinite or NaN."""

from collections.abc import Sequence
from typing import Any

import opwire.array_api as xp
from opwire import linalg, prims
from opwire.array_api.dispatch import bind
from opwire.array_api.functions.products import adjoint, conjugated
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.layout import Spec
from opwire.transforms.forward import jvp_rule
from opwire.transforms.reverse import transpose_rule
from opwire.transforms.rules.families import (
    Tangents,
    along_axes,
    broadcasting,
    no_derivative,
    total,
    unbroadcast,
    wide_jvp_rule,
)

broadcasting(prims.solve)
for _primitive in (
    prims.inv, prims.pinv, prims.cholesky, prims.det, prims.adjugate, prims.slogdet, prims.eigh,
    prims.eig, prims.qr, prims.svd,
):  # fmt: skip
    along_axes(_primitive)
for _primitive in (prims.lu, prims.pivoted_order, prims.householder):
    along_axes(_primitive)
    no_derivative(_primitive, "its result is in LAPACK's packed form")


def _real(x: Tensor) -> Tensor:
    return cast(x, dtypes.real_part(x.dtype))


def _on_diagonal(x: Tensor) -> Tensor:
    return xp.eye(x.shape[-1], dtype=dtypes.bool_, device=x.device)


def _hermitian(x: Tensor) -> Tensor:
    """The Hermitian matrix that the lower triangle of `x` stands for."""
    below = xp.tril(x, k=-1)
    return xp.where(_on_diagonal(x), _real(x), below + adjoint(below))


def _inverse_gaps(values: Tensor) -> Tensor:
    """1 / (values[j] - values[i]) at (i, j), and 0 on the diagonal."""
    same = _on_diagonal(values)
    return xp.where(same, 0, 1 / xp.where(same, 1, values[..., None, :] - values[..., None]))


def _divided(x: Tensor, matrix: Tensor) -> Tensor:
    """x @ inv(matrix)."""
    return linalg.solve(matrix.mT, x.mT).mT


def _trace_of_product(left: Tensor, right: Tensor) -> Tensor:
    return xp.sum(left.mT * right, (-2, -1))


def _paired(left: Tensor, right: Tensor) -> Tensor:
    """The real part of the diagonal of leftᴴ @ right."""
    return _real(xp.sum(conjugated(left) * right, -2))


@wide_jvp_rule(prims.solve)
def _solve_jvp(tangents: Tangents, x1: Tensor, x2: Tensor, *, out: Tensor) -> Tensor:
    dx1, dx2 = tangents
    change = total(dx2, None if dx1 is None else dx1 @ -out)
    assert change is not None
    return bind(prims.solve, x1, change)


@transpose_rule(prims.solve)
def _solve_transpose(cotangent: Tensor, x1: Tensor, x2: Spec) -> Tangents:
    return [None, unbroadcast(bind(prims.solve, x1.mT, cotangent), x2.shape)]


@wide_jvp_rule(prims.inv)
def _inv_jvp(tangents: Sequence[Tensor], x: Tensor, *, out: Tensor) -> Tensor:
    return -out @ tangents[0] @ out


@wide_jvp_rule(prims.pinv)
def _pinv_jvp(tangents: Tangents, x: Tensor, rtol: Tensor, *, out: Tensor) -> Tensor | None:
    if (dx := tangents[0]) is None:
        return None
    # Products are grouped so that no square of the longer side is formed.
    wide = x.shape[-2] < x.shape[-1]
    if wide:
        x, dx, out = x.mT, dx.mT, out.mT
    rows = out @ adjoint(out) @ adjoint(dx)
    columns = adjoint(dx) @ adjoint(out) @ out
    result = rows - (rows @ x + out @ dx) @ out + columns - out @ x @ columns
    return result.mT if wide else result


@wide_jvp_rule(prims.cholesky)
def _cholesky_jvp(tangents: Sequence[Tensor], x: Tensor, *, out: Tensor) -> Tensor:
    whitened = _divided(linalg.solve(out, _hermitian(tangents[0])), adjoint(out))
    return out @ xp.where(_on_diagonal(x), whitened * 0.5, xp.tril(whitened))


@wide_jvp_rule(prims.det, out_for=())
def _det_jvp(tangents: Sequence[Tensor], x: Tensor, *, out: Tensor) -> Tensor:
    return _trace_of_product(bind(prims.adjugate, x), tangents[0])


@wide_jvp_rule(prims.adjugate)
def _adjugate_jvp(tangents: Sequence[Tensor], x: Tensor, *, out: Tensor) -> Tensor:
    relative = linalg.solve(x, tangents[0])
    return linalg.trace(relative)[..., None, None] * out - relative @ out


@wide_jvp_rule(prims.slogdet)
def _slogdet_jvp(tangents: Sequence[Tensor], x: Tensor, *, out: Sequence[Tensor]) -> Tangents:
    d_log = _trace_of_product(linalg.inv(x), tangents[0])
    if x.dtype not in dtypes.COMPLEX:
        return [None, d_log]
    return [(d_log - _real(d_log)) * out[0], _real(d_log)]


@wide_jvp_rule(prims.eigh)
def _eigh_jvp(tangents: Sequence[Tensor], x: Tensor, *, out: Any, vectors: bool) -> Any:
    values, basis = out if vectors else linalg.eigh(x)
    moved = _hermitian(tangents[0]) @ basis
    if not vectors:
        return _paired(basis, moved)
    return _paired(basis, moved), basis @ (_inverse_gaps(values) * (adjoint(basis) @ moved))


@wide_jvp_rule(prims.eig)
def _eig_jvp(tangents: Sequence[Tensor], x: Tensor, *, out: Any, vectors: bool) -> Any:
    values, basis = out if vectors else linalg.eig(x)
    mixing = linalg.solve(basis, tangents[0] @ basis)
    d_values = linalg.diagonal(mixing).copy()
    if not vectors:
        return d_values
    turn = basis @ (_inverse_gaps(values) * mixing)
    # Each vector keeps length 1, and LAPACK keeps its largest component real.
    turn = turn - basis * _paired(basis, turn)[..., None, :]
    rows = xp.arange(x.shape[-1], device=x.device)[:, None]
    largest = rows == xp.argmax(xp.abs(basis), -2, keepdims=True) if x.size else rows < 0
    drift = xp.sum(turn * xp.where(largest, 1 / xp.where(largest, basis, 1), 0), -2, keepdims=True)
    return d_values, turn - basis * (drift - _real(drift))


@wide_jvp_rule(prims.qr)
def _qr_jvp(tangents: Sequence[Tensor], x: Tensor, *, out: Sequence[Tensor], mode: str) -> Tangents:
    (dx,), (q, r), count = tangents, out, min(x.shape[-2:])
    if not x.size:
        return [None, None]
    if q.shape[-1] > count:
        raise TypeError("the complete qr of a tall matrix has no derivative; use mode='reduced'")
    scaled = _divided(dx[..., :count], r[..., :count])
    inner = adjoint(q) @ scaled
    turn = xp.tril(inner, k=-1)
    turn = turn - adjoint(turn)
    if x.dtype in dtypes.COMPLEX:  # the diagonal of R stays real
        turn = xp.where(_on_diagonal(inner), inner - _real(inner), turn)
    return [q @ (turn - inner) + scaled, xp.triu(adjoint(q) @ dx - turn @ r)]


@wide_jvp_rule(prims.svd)
def _svd_jvp(tangents: Sequence[Tensor], x: Tensor, *, out: Any, mode: str) -> Any:
    (dx,), (rows, columns) = tangents, x.shape[-2:]
    if mode == "full" and not x.size:
        return None, None, None
    if mode == "full" and rows != columns:
        raise TypeError(
            "the full svd of a matrix that is not square has no derivative; "
            "pass full_matrices=False"
        )
    u, values, vh = linalg.svd(x, full_matrices=False) if mode == "values" else out
    v = adjoint(vh)
    moved = dx @ v
    if mode == "values":
        return _paired(u, moved)
    inner, across, same = adjoint(u) @ moved, values[..., None, :], _on_diagonal(values)
    # The Hermitian part turns U and V together, and the rest turns them apart.
    together = (inner + adjoint(inner)) * (0.5 * _inverse_gaps(values))
    sums = across + values[..., None]
    if x.dtype not in dtypes.COMPLEX:  # the diagonal is 0, even for a singular value of 0
        sums = xp.where(same, 1, sums)
    apart = (inner - adjoint(inner)) * (0.5 / sums)
    du, dv = u @ (together + apart), v @ (together - apart)
    if rows > columns:
        du = du + (moved - u @ inner) * (1 / across)
    if rows < columns:
        dv = dv + (adjoint(dx) @ u - v @ adjoint(inner)) * (1 / across)
    return du, _paired(u, moved), adjoint(dv)


broadcasting(prims.solve_triangular)


@jvp_rule(prims.solve_triangular)
def _solve_triangular_jvp(
    tangents: Tangents, x1: Tensor, _: Tensor, *, out: Tensor, upper: bool, unit: bool
) -> Tensor:
    dx1, change = tangents
    if dx1 is not None:
        read = xp.triu(dx1, k=int(unit)) if upper else xp.tril(dx1, k=-unit)
        change = total(change, read @ -out)
    assert change is not None
    return bind(prims.solve_triangular, x1, change, upper=upper, unit=unit)


@transpose_rule(prims.solve_triangular)
def _solve_triangular_transpose(
    cotangent: Tensor, x1: Tensor, x2: Spec, *, upper: bool, unit: bool
) -> Tangents:
    pulled = bind(prims.solve_triangular, x1.mT, cotangent, upper=not upper, unit=unit)
    return [None, unbroadcast(pulled, x2.shape)]
