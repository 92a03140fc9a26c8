"""Products and diagonals, where the Array API's differ from NumPy's main namespace."""

from typing import Any

import opwire.array_api as xp
from opwire.array_api.arguments import integer, wrap_axis
from opwire.array_api.catalog import api
from opwire.array_api.promotion import cast, promoted, tensor, wide
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.linalg.solving import inv
from opwire.prims.core import require_rank
from opwire.prims.linalg import require_square

__all__ = ["cross", "diagonal", "matrix_power", "outer", "trace"]


@api("linalg")
def diagonal(x: Tensor, /, *, offset: int = 0) -> Tensor:
    """A view of the diagonal of each matrix that lies `offset` above the main one."""
    return xp.diagonal(x, offset, -2, -1)


@api("linalg")
def trace(x: Tensor, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """The sum of a diagonal of each matrix."""
    return xp.trace(x, offset, -2, -1, dtype)


@api("linalg")
def outer(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The outer product of two vectors."""
    left, right = promoted(x1, x2)
    require_rank("x1", left.layout.spec, 1, 1)
    require_rank("x2", right.layout.spec, 1, 1)
    return xp.outer(left, right)


@api("linalg")
def cross(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """The cross product of the 3-vectors along `axis`. The other axes broadcast."""
    operands = _three_long(promoted(x1, x2), axis)
    a, b = (xp.unstack(wide(x), wrap_axis(axis, x.shape)) for x in operands)
    parts = [a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return cast(xp.stack(parts, axis), operands[0].dtype)


def _three_long(operands: list[Tensor], axis: int) -> list[Tensor]:
    for name, x in zip(("x1", "x2"), operands, strict=True):
        if x.shape[wrap_axis(axis, x.shape)] != 3:
            raise ValueError(f"{name} has shape {x.shape}; expected extent 3 on axis {axis}")
    return operands


@api("linalg")
def matrix_power(x: Tensor, n: int, /) -> Tensor:
    """`x` multiplied by itself `n` times, or its inverse if `n` is negative."""
    x, n = tensor(x), integer("n", n)
    require_square("x", x.layout.spec)
    if n == 0:
        return xp.full(x.shape, xp.eye(x.shape[-1], dtype=x.dtype, device=x.device))
    result = base = inv(wide(x)) if n < 0 else wide(x)
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result
        if bit == "1":
            result = result @ base
    return x.copy() if result is x else cast(result, x.dtype)
