"""LU and Householder factorisations, in LAPACK's packed forms."""

from typing import Any

import torch

import opwire.array_api as xp
from opwire import linalg, prims
from opwire.array_api.dispatch import bind, bind_all
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank, require_same_dtype, require_shape
from opwire.torch.aten.mathematics.linalg import adjoint, solve_triangular
from opwire.torch.aten.table import aten, call_lowering, kernel, lowering, raised


def _eye(like: Tensor, rows: int, columns: int) -> Tensor:
    return xp.eye(rows, columns, dtype=like.dtype, device=like.device)


def _unit_lower(packed: Tensor, columns: int) -> Tensor:
    return xp.tril(packed[..., :columns], k=-1) + _eye(packed, packed.shape[-2], columns)


def _factored(a: Tensor, pivot: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The last is LAPACK's `info`: where U's diagonal first has a zero, from 1, or else 0."""
    if not pivot:
        raise ValueError("pivot is False; expected True, as on the CPU")
    packed, pivots = bind_all(prims.lu, [a], {})
    count = pivots.shape[-1]
    before = xp.sum(xp.cumulative_sum(linalg.diagonal(packed) == 0, axis=-1) == 0, -1)
    return packed, pivots, cast((before + 1) % (count + 1), dtypes.int32)


@kernel("linalg_lu_factor_ex")
def _lu_factor(a: torch.Tensor, *, pivot: bool = True, check_errors: bool = False) -> Any:
    results = raised(call_lowering(_factored, (a, pivot), {}))
    if check_errors:
        aten._linalg_check_errors(results[2], "torch.linalg.lu_factor_ex", is_matrix=a.ndim == 2)
    return results


@lowering("lu_unpack")
def _lu_unpack(packed: Tensor, pivots: Tensor, data: bool = True, order: bool = True) -> Any:
    require_rank("LU_data", packed.layout.spec, 2)
    rows, count = packed.shape[-2], min(packed.shape[-2:])
    permutation = lower = upper = xp.zeros(0, dtype=packed.dtype, device=packed.device)
    if order:
        places = _row_order(packed, pivots)[..., None, :]
        permutation = cast(xp.arange(rows, device=packed.device)[:, None] == places, packed.dtype)
    if data:
        lower, upper = _unit_lower(packed, count), xp.triu(packed[..., :count, :])
    return permutation, lower, upper


def _row_order(packed: Tensor, pivots: Tensor) -> Tensor:
    require_shape("pivots", pivots.layout.spec, (*packed.shape[:-2], min(packed.shape[-2:])))
    return bind(prims.pivoted_order, pivots, rows=packed.shape[-2])


@lowering("linalg_lu")
def _lu(a: Tensor, *, pivot: bool = True) -> Any:
    return _lu_unpack(*_factored(a, pivot)[:2])


@lowering("linalg_lu_solve")
def _lu_solve(
    packed: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, **options: bool
) -> Tensor:
    is_adjoint = options.get("adjoint", False)
    if not left:
        return adjoint(_lu_solve(packed, pivots, adjoint(b), adjoint=not is_adjoint))
    stack = xp.broadcast_shapes(packed.shape[:-2], b.shape[:-2])
    b = xp.broadcast_to(b, (*stack, *b.shape[-2:]))
    order = _row_order(packed, pivots)

    def rows(x: Tensor, places: Tensor) -> Tensor:
        return xp.take_along_axis(x, xp.broadcast_to(places[..., None], x.shape), axis=-2)

    if is_adjoint:
        halfway = solve_triangular(adjoint(packed), b, upper=False)
        solved = solve_triangular(adjoint(packed), halfway, upper=True, unitriangular=True)
        return rows(solved, xp.argsort(order))
    halfway = solve_triangular(packed, rows(b, order), upper=False, unitriangular=True)
    return solve_triangular(packed, halfway, upper=True)


lowering("geqrf")(lambda a: tuple(bind_all(prims.householder, [a], {})))


def _reflected(packed: Tensor, tau: Tensor, x: Tensor, *, inverse: bool = False) -> Tensor:
    """Q @ x, or Qᴴ @ x, where Q is the product of the reflectors. As I - V T Vᴴ, it has no loop."""
    require_same_dtype(input=packed.layout.spec, tau=tau.layout.spec, other=x.layout.spec)
    if tau.shape[:-1] != packed.shape[:-2] or tau.shape[-1] > min(packed.shape[-2:]):
        raise ValueError(
            f"tau has shape {tau.shape}; expected at most one for each column of {packed.shape}"
        )
    wide = dtypes.promote_types(packed.dtype, dtypes.float64)
    vectors = _unit_lower(cast(packed, wide), tau.shape[-1])
    scales, values = cast(tau, wide)[..., None], cast(x, wide)
    # T is the inverse of (I + diag(tau) · the part of VᴴV above its diagonal), times diag(tau).
    system, along = scales * (adjoint(vectors) @ vectors), adjoint(vectors) @ values
    if inverse:
        solved = solve_triangular(adjoint(system), along, upper=False, unitriangular=True)
        weights = adjoint(scales).mT * solved
    else:
        weights = solve_triangular(system, scales * along, upper=True, unitriangular=True)
    return cast(values - vectors @ weights, packed.dtype)


@lowering("linalg_householder_product")
def _householder_product(packed: Tensor, tau: Tensor) -> Tensor:
    require_rank("input", packed.layout.spec, 2)
    rows, columns = packed.shape[-2:]
    if rows < columns:
        raise ValueError(f"input has shape {packed.shape}; expected no more columns than rows")
    return _reflected(packed, tau, _eye(packed, rows, columns))


@lowering("ormqr")
def _ormqr(
    packed: Tensor, tau: Tensor, other: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    require_rank("other", other.layout.spec, 2)
    if left:
        return _reflected(packed, tau, other, inverse=transpose)
    return adjoint(_reflected(packed, tau, adjoint(other), inverse=not transpose))
