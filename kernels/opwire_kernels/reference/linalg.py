from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout
from opwire_kernels.arrays import Array, outputs_of, store, widened
from opwire_kernels.cancellation import check
from opwire_kernels.reference.long_factorizations import is_long, linalg
from opwire_kernels.reference.stoppable import checked, matrix_product
from opwire_kernels.table import Estimate, kernel, wide_copies

# From here on, a determinant takes long enough that other threads would notice.
_NOTICEABLE_SIDE = 256
# LU takes so many columns at a time, and can be cancelled in between.
_PANEL = 256


def _double_copies(count: int) -> Estimate:
    """NumPy calls LAPACK in double precision, whatever the dtype."""

    def estimate(*inputs: Layout, out: Layout | tuple[Layout, ...], **_: object) -> int:
        operands = (*inputs, *outputs_of(out))
        copies = count + len(operands) * is_long(*inputs)  # for another process
        return copies * max(x.size * (16 if x.dtype in dtypes.COMPLEX else 8) for x in operands)

    return estimate


def finite_values(x: Array) -> Array:
    """Iterative factorisations may never end on an infinity."""
    if not np.isfinite(x).all():
        raise np.linalg.LinAlgError("x holds NaN or an infinity; expected finite values")
    return widened(x)


def _store_each(outputs: Iterable[Array], results: Iterable[Array]) -> None:
    for out, result in zip(outputs, results, strict=True):
        store(out, result)


@kernel(prims.solve, temporaries=_double_copies(6))
def solve(x1: Array, x2: Array, *, out: Array) -> None:
    if x1.size > x1.shape[-1] ** 2 or out.ndim == 2:
        store(out, linalg(np.linalg.solve, widened(x1), widened(x2)))
        return
    # One matrix is factorised once, for the columns of the whole stack.
    columns, rows = np.moveaxis(np.broadcast_to(widened(x2), out.shape), -2, 0), x1.shape[-1]
    solved = linalg(np.linalg.solve, widened(x1).reshape(rows, rows), columns.reshape(rows, -1))
    store(np.moveaxis(out, -2, 0), solved.reshape(columns.shape))


@kernel(prims.inv, temporaries=_double_copies(5))
def inv(x: Array, *, out: Array) -> None:
    store(out, linalg(np.linalg.inv, widened(x)))


def checked_rtol(rtol: Array) -> Array:
    if not np.all(rtol >= 0):
        raise ValueError("rtol is negative or NaN; expected 0 or more")
    return rtol


@kernel(prims.pinv, temporaries=_double_copies(12))
def pinv(x: Array, rtol: Array, *, out: Array) -> None:
    store(out, linalg(np.linalg.pinv, finite_values(x), checked_rtol(rtol)))


@kernel(prims.cholesky, temporaries=_double_copies(4))
def cholesky(x: Array, *, out: Array) -> None:
    store(out, linalg(np.linalg.cholesky, widened(x)))


def _is_noticeable(x: Array) -> bool:
    on_host = isinstance(x, np.ndarray)
    return on_host and x.shape[-1] >= _NOTICEABLE_SIDE and not is_long(x, name="det")


def _log_determinant(x: Array) -> tuple[Array, Array]:
    """NumPy's keeps the GIL. SciPy's LU does not, and has threads too."""
    if not _is_noticeable(x):
        signs, logarithms = linalg(np.linalg.slogdet, x)
        return signs, logarithms
    wide = dtypes.promote_types(x.dtype, dtypes.float64)
    factorise: Any = scipy.linalg.get_lapack_funcs("getrf", dtype=wide)
    signs, logarithms = np.zeros(x.shape[:-2], wide), np.full(x.shape[:-2], -np.inf)
    for place in np.ndindex(signs.shape):
        check()
        factors, pivots, is_singular = factorise(x[place].astype(wide, "F"), overwrite_a=True)
        if not is_singular:
            diagonal, swaps = factors.diagonal(), np.count_nonzero(pivots != np.arange(len(pivots)))
            units = np.sign(diagonal) if wide in dtypes.COMPLEX else np.where(diagonal < 0, -1, 1)
            signs[place] = (-1) ** swaps * units.prod()
            logarithms[place] = np.log(abs(diagonal)).sum()
    return signs, logarithms


def _determinant(x: Array) -> Array:
    if not _is_noticeable(x):
        return linalg(np.linalg.det, x)  # type: ignore[no-any-return]
    signs, logarithms = _log_determinant(x)
    return signs * np.exp(logarithms)


@kernel(prims.det, temporaries=_double_copies(3))
def det(x: Array, *, out: Array) -> None:
    store(out, _determinant(widened(x)))


def _adjugate_by_svd(x: Array) -> Array:
    u, values, vh = linalg(np.linalg.svd, x)
    padded = np.pad(values, ((0, 0), (1, 1)), constant_values=1)
    others = np.cumprod(padded[:, :-2], -1) * np.cumprod(padded[:, :1:-1], -1)[:, ::-1]
    scaled = others * (_determinant(u) * _determinant(vh))[:, None]
    return matrix_product(vh.conj().mT * scaled[:, None], u.conj().mT)


@kernel(prims.adjugate, temporaries=_double_copies(14))
def adjugate(x: Array, *, out: Array) -> None:
    x = x.astype(dtypes.promote_types(x.dtype, dtypes.float64))
    determinant, result = _determinant(x), np.full_like(x, np.nan)
    finite = np.isfinite(x).all((-2, -1))
    regular, singular = finite & (determinant != 0), finite & (determinant == 0)
    result[regular] = linalg(np.linalg.inv, x[regular]) * determinant[regular][:, None, None]
    result[singular] = _adjugate_by_svd(x[singular])
    store(out, result)


@kernel(prims.slogdet, temporaries=_double_copies(3))
def slogdet(x: Array, *, out: tuple[Array, ...]) -> None:
    _store_each(out, _log_determinant(widened(x)))


@kernel(prims.eigh, temporaries=_double_copies(7))
def eigh(x: Array, *, out: Any, vectors: bool) -> None:
    lower = finite_values(np.tril(x))
    if vectors:
        _store_each(out, linalg(np.linalg.eigh, lower))
    else:
        store(out, linalg(np.linalg.eigvalsh, lower))


@kernel(prims.eig, temporaries=_double_copies(7))
def eig(x: Array, *, out: Any, vectors: bool) -> None:
    if vectors:
        _store_each(out, linalg(np.linalg.eig, finite_values(x)))
    else:
        store(out, linalg(np.linalg.eigvals, finite_values(x)))


@kernel(prims.qr, temporaries=_double_copies(7))
def qr(x: Array, *, out: tuple[Array, ...], mode: prims.QrMode) -> None:
    _store_each(out, linalg(np.linalg.qr, widened(x), mode=mode))


@kernel(prims.svd, temporaries=_double_copies(11))
def svd(x: Array, *, out: Any, mode: prims.SvdMode) -> None:
    if mode == "values":
        store(out, linalg(np.linalg.svdvals, finite_values(x)))
    else:
        _store_each(out, linalg(np.linalg.svd, finite_values(x), full_matrices=mode == "full"))


@kernel(prims.solve_triangular, temporaries=wide_copies(3))
def solve_triangular(x1: Array, x2: Array, *, out: Array, upper: bool, unit: bool) -> None:
    if upper:  # backwards, it is a lower triangle
        x1, x2, out = x1[..., ::-1, ::-1], x2[..., ::-1, :], out[..., ::-1, :]
    matrix, solved = widened(x1), widened(np.broadcast_to(x2, out.shape)).copy()
    for row in checked(range(matrix.shape[-1])):
        this = np.s_[row : row + 1]
        solved[..., this, :] -= matrix[..., this, :row] @ solved[..., :row, :]
        if not unit:
            solved[..., this, :] /= matrix[..., this, this]
    store(out, solved)


def _factorize(a: Array, pivots: Array) -> None:
    """LU of one matrix, in place."""
    getrf: Any = scipy.linalg.get_lapack_funcs("getrf", dtype=a.dtype)
    for start in range(0, len(pivots), _PANEL):
        check()
        end = min(start + _PANEL, len(pivots))
        panel, swaps, _ = getrf(a[start:, start:end])
        pivots[start:end] = swaps + start + 1
        if end - start < a.shape[1]:
            for row, other in enumerate(swaps + start, start):
                a[[row, other]] = a[[other, row]]
        a[start:, start:end] = panel
        if end < a.shape[1]:
            a[start:end, end:] = scipy.linalg.solve_triangular(
                panel[: end - start],
                a[start:end, end:],
                lower=True,
                unit_diagonal=True,
                check_finite=False,
            )
            a[end:, end:] -= matrix_product(a[end:, start:end], a[start:end, end:])


@kernel(prims.lu, temporaries=wide_copies(4))
def lu(x: Array, *, out: tuple[Array, ...]) -> None:
    packed = widened(x).copy()
    for place in np.ndindex(x.shape[:-2] if x.size else (0,)):
        _factorize(packed[place], out[1][place])
    store(out[0], packed)


@kernel(prims.pivoted_order, temporaries=lambda pivots, *, out, **_: 5 * out.nbytes)
def pivoted_order(pivots: Array, *, out: Array, rows: int) -> None:
    if not np.all((pivots >= 1) & (pivots <= rows)):
        raise ValueError(f"a pivot is out of range; expected 1 to {rows}")
    out[...] = np.arange(rows)
    for row in checked(range(pivots.shape[-1])):
        others, displaced = pivots[..., row, None] - 1, out[..., row, None].copy()
        out[..., row, None] = np.take_along_axis(out, others, -1)
        np.put_along_axis(out, others, displaced, -1)


@kernel(prims.householder, temporaries=_double_copies(5))
def householder(x: Array, *, out: tuple[Array, ...]) -> None:
    transposed, scales = linalg(np.linalg.qr, widened(x), mode="raw")
    _store_each(out, (transposed.mT, scales))
