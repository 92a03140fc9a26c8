"""Matrix and tensor products."""

import math
from collections.abc import Sequence
from typing import Any

from opwire import prims
from opwire.array_api.arguments import integer, wrap_axes, wrap_axis
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.functions import reductions
from opwire.array_api.functions.einsum import einsum
from opwire.array_api.functions.elementwise import conj
from opwire.array_api.promotion import promoted
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.array_api.views import diagonal, moveaxis, reshape
from opwire.prims import dtypes
from opwire.prims.core import require_rank

__all__ = ["dot", "einsum", "kron", "matmul", "outer", "tensordot", "trace", "vecdot"]


@api()
def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The matrix product. Leading axes broadcast; a vector is a row on the left, else a column."""
    left, right = promoted(x1, x2)
    if left.ndim > 1 and right.ndim > 1:
        return bind(prims.matmul, left, right)
    require_rank("x1", left.layout.spec, 1)
    require_rank("x2", right.layout.spec, 1)
    rows, columns = left.shape[-2:-1], right.shape[1:][-1:]
    product = bind(prims.matmul, left if rows else left[None], right if columns else right[:, None])
    return reshape(product, (*product.shape[:-2], *rows, *columns))


def conjugated(x: Tensor) -> Tensor:
    """The conjugate, which for real `x` is `x` itself."""
    return conj(x) if x.dtype in dtypes.COMPLEX else x


def adjoint(x: Tensor) -> Tensor:
    """The conjugate transpose of each matrix."""
    return conjugated(x).mT


def _paired_axes(left: Tensor, right: Tensor, axes: Any) -> tuple[Sequence[int], Sequence[int]]:
    if isinstance(axes, Sequence):
        if len(axes) != 2:
            raise ValueError(f"axes is {axes}; expected a count, or the axes of x1 and those of x2")
        return wrap_axes(axes[0], left.shape), wrap_axes(axes[1], right.shape)
    count, most = integer("axes", axes), min(left.ndim, right.ndim)
    if not 0 <= count <= most:
        raise ValueError(f"axes is {count}; expected 0 to {most}")
    return range(left.ndim - count, left.ndim), range(count)


@api()
def tensordot(x1: TensorLike, x2: TensorLike, /, axes: int | Sequence[Any] = 2) -> Tensor:
    """The sum of products over two lists of axes, or over the last `axes` of x1 and first of x2."""
    left, right = promoted(x1, x2)
    left_axes, right_axes = _paired_axes(left, right, axes)
    summed, partners = [left.shape[a] for a in left_axes], [right.shape[a] for a in right_axes]
    if summed != partners:
        raise ValueError(f"the axes to sum have extents {summed} and {partners}; expected the same")
    left = moveaxis(left, left_axes, range(-len(summed), 0))
    right = moveaxis(right, right_axes, range(len(summed)))
    rows, columns = left.shape[: left.ndim - len(summed)], right.shape[len(summed) :]
    depth = math.prod(summed)
    product = left.reshape(math.prod(rows), depth) @ right.reshape(depth, math.prod(columns))
    return reshape(product, rows + columns)


@api()
def vecdot(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """The sum of conj(x1) · x2 along `axis`. The other axes broadcast."""
    left, right = (moveaxis(x, wrap_axis(axis, x.shape), -1) for x in promoted(x1, x2))
    if left.shape[-1] != right.shape[-1]:
        raise ValueError(
            f"axis {axis} has extents {left.shape[-1]} and {right.shape[-1]}; expected the same"
        )
    return matmul(conjugated(left)[..., None, :], right[..., None])[..., 0, 0]


@api()
def dot(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """NumPy's `dot`: sums over the last axis of x1 and the last but one, or only, axis of x2."""
    left, right = promoted(x1, x2)
    if not left.ndim or not right.ndim:
        return left * right
    return tensordot(left, right, (-1, max(right.ndim - 2, 0)))


@api()
def outer(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The matrix of each element of x1 times each element of x2."""
    left, right = promoted(x1, x2)
    return left.ravel()[:, None] * right.ravel()


@api()
def kron(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The Kronecker product: a block for each element of x1, which holds x2 times that element."""
    left, right = promoted(x1, x2)
    rank = max(left.ndim, right.ndim)
    blocks, within = ((1,) * (rank - x.ndim) + x.shape for x in (left, right))
    left = reshape(left, [extent for n in blocks for extent in (n, 1)])
    right = reshape(right, [extent for n in within for extent in (1, n)])
    return reshape(left * right, [m * n for m, n in zip(blocks, within, strict=True)])


@api()
def trace(
    x: Tensor, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None
) -> Tensor:
    """The sum of a `diagonal`."""
    return reductions.sum(diagonal(x, offset, axis1, axis2), -1, dtype=dtype)
