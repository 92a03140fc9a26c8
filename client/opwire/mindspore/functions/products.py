"""Matrix products and linear systems."""

import math

import opwire.array_api as xp
from opwire import linalg
from opwire.array_api.arguments import integers, wrap_axis
from opwire.array_api.tensor import Tensor
from opwire.mindspore.functions.promotion import promoted
from opwire.mindspore.functions.registry import Inexact, Ints, Numbers, operator, require_ndim
from opwire.prims.core import require_rank, require_same_dtype, require_shape


def _require_matrices(x1: Tensor, x2: Tensor, least: int = 2) -> None:
    require_rank("x1", x1.layout.spec, least)
    require_rank("x2", x2.layout.spec, least)


@operator()
def matmul(x1: Numbers, x2: Numbers) -> Tensor:
    """The matrix product, with NumPy's rules for vectors and batches."""
    return xp.matmul(*promoted(x1, x2))


@operator()
def bmm(x1: Numbers, x2: Numbers) -> Tensor:
    """The products of two batches of matrices."""
    _require_matrices(x1, x2)
    return matmul(x1, x2)


@operator()
def dot(x1: Numbers, x2: Numbers) -> Tensor:
    """Contract the last axis of `x1` with the second last of `x2`. Each needs two axes or more."""
    _require_matrices(x1, x2)
    return xp.dot(*promoted(x1, x2))


@operator()
def tensor_dot(x1: Numbers, x2: Numbers, axes: Ints | tuple[Ints, Ints]) -> Tensor:
    """Contract the last `axes` axes of `x1` with the first of `x2`, or the two lists given."""
    return xp.tensordot(*promoted(x1, x2), axes)


@operator()
def batch_dot(x1: Numbers, x2: Numbers, axes: Ints | None = None) -> Tensor:
    """For each index on axis 0, contract axis `axes[0]` of `x1` with `axes[1]` of `x2`."""
    _require_matrices(x1, x2)
    pair = (x1.ndim - 1, max(x2.ndim - 2, 1)) if axes is None else integers("axes", axes)
    first, second = wrap_axis(pair[0], x1.shape), wrap_axis(pair[-1], x2.shape)
    if len(pair) > 2 or 0 in (first, second):
        raise ValueError(f"axes is {axes}; expected one or two axes, neither of them the batch's")
    if len(x1) != len(x2):
        raise ValueError(f"x1 has shape {x1.shape} and x2 {x2.shape}; expected equal batches")
    x1, x2 = xp.moveaxis(x1, first, -1), xp.moveaxis(x2, second, 1)
    rows, columns = x1.shape[1:-1], x2.shape[2:]
    product = matmul(
        x1.reshape(len(x1), math.prod(rows), x1.shape[-1]),
        x2.reshape(*x2.shape[:2], math.prod(columns)),
    )
    return product.reshape(len(x1), *(rows + columns or (1,)))


@operator()
def ger(x1: Numbers, x2: Numbers) -> Tensor:
    """The outer product of two vectors."""
    require_ndim("x1", x1, 1)
    require_ndim("x2", x2, 1)
    return xp.outer(*promoted(x1, x2))


@operator()
def matrix_solve(matrix: Inexact, rhs: Inexact, adjoint: bool = False) -> Tensor:
    """The x for which matrix @ x = rhs, or with the conjugate transpose if `adjoint`."""
    require_same_dtype(matrix=matrix.layout.spec, rhs=rhs.layout.spec)
    require_rank("matrix", matrix.layout.spec, 2)
    require_shape("rhs", rhs.layout.spec, (*matrix.shape[:-1], *rhs.shape[-1:]))
    return linalg.solve(xp.conj(matrix.mT) if adjoint else matrix, rhs)
