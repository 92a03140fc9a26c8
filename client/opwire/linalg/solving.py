"""Linear systems, inverses and rank."""

from typing import NamedTuple

import numpy as np

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.functions.products import conjugated
from opwire.array_api.promotion import cast, floating, promoted, tensor, wide
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.linalg.factorizations import svdvals
from opwire.prims import dtypes
from opwire.prims.core import require_rank

__all__ = ["inv", "lstsq", "matrix_rank", "pinv", "solve"]


class LstsqResult(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _cutoff(x: Tensor, rtol: TensorLike | None) -> Tensor:
    """The share of the largest singular value up to which others count as zero."""
    require_rank("x", x.layout.spec, 2)
    if rtol is None:
        rtol = max(x.shape[-2:]) * float(np.finfo(dtypes.accumulator(x.dtype)).eps)
    return cast(tensor(rtol, x), dtypes.float64)


def _rank(values: Tensor, cutoff: Tensor) -> Tensor:
    return xp.sum(values > values[..., :1] * cutoff[..., None], -1)


@api("linalg")
def solve(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The y for which x1 @ y is x2. That is a vector if it has one axis, else matrices."""
    matrix, right = promoted(x1, x2, to_inexact=True)
    if right.ndim == 1:
        return bind(prims.solve, matrix, right[:, None])[..., 0]
    return bind(prims.solve, matrix, right)


@api("linalg")
def inv(x: Tensor, /) -> Tensor:
    """The inverse."""
    return bind(prims.inv, floating(x))


@api("linalg")
def pinv(x: Tensor, /, rtol: TensorLike | None = None) -> Tensor:
    """The pseudo-inverse. Singular values up to `rtol` times the largest count as zero."""
    x = floating(x)
    cutoff = _cutoff(x, rtol)
    stack = xp.broadcast_shapes(x.shape[:-2], cutoff.shape)
    return bind(
        prims.pinv, xp.broadcast_to(x, stack + x.shape[-2:]), xp.broadcast_to(cutoff, stack)
    )


@api("linalg")
def matrix_rank(x: Tensor, /, *, rtol: TensorLike | None = None) -> Tensor:
    """The number of singular values above `rtol` times the largest."""
    x = floating(x)
    return _rank(svdvals(wide(x)), _cutoff(x, rtol))


@api("linalg")
def lstsq(a: TensorLike, b: TensorLike, /, rcond: TensorLike | None = None) -> LstsqResult:
    """The shortest x that brings a @ x nearest to b, with what `a` and the fit are like.

    `residuals` is the squared error of each column of b, whatever the shape and rank of `a`.
    """
    a, b = promoted(a, b, to_inexact=True)
    require_rank("a", a.layout.spec, 2)
    require_rank("b", b.layout.spec, 1)
    dtype, working = a.dtype, dtypes.accumulator(a.dtype)
    a, columns = cast(a, working), cast(b[:, None] if b.ndim == 1 else b, working)
    if columns.shape[-2] != a.shape[-2]:
        raise ValueError(f"b has {columns.shape[-2]} rows; expected {a.shape[-2]}, as a has")
    cutoff = _cutoff(a, rcond)
    # As in NumPy, a negative value stands for the dtype's precision.
    cutoff = xp.where(cutoff < 0, float(np.finfo(working).eps), cutoff)
    inverse, values = pinv(a, cutoff), svdvals(a)
    solution = inverse @ columns
    # Refining once wins back what multiplying by an ill-conditioned inverse loses.
    solution = solution + inverse @ (columns - a @ solution)
    error, real = columns - a @ solution, dtypes.real_part(dtype)
    return LstsqResult(
        cast(solution[..., 0] if b.ndim == 1 else solution, dtype),
        cast(xp.sum(conjugated(error) * error, -2), real),
        _rank(values, cutoff),
        cast(values, real),
    )
