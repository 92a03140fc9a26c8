"""Conversions of sparse matrices, each of which is the tuple of its constructor's arguments."""

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import integers
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.mindspore.functions.registry import operator, require_ndim, require_tensor
from opwire.prims import dtypes
from opwire.prims.core import require_shape
from opwire.prims.layout import Shape

Coo = tuple[Tensor, Tensor, Shape]
Csr = tuple[Tensor, Tensor, Tensor, Shape]


def checked_coo(indices: Tensor, values: Tensor, shape: Shape) -> Coo:
    require_tensor("indices", indices, dtypes.INTEGRAL)
    require_tensor("values", values)
    require_ndim("values", values, 1)
    require_shape("indices", indices.layout.spec, (len(values), 2))
    return indices, values, _matrix_shape(shape)


def checked_csr(indptr: Tensor, indices: Tensor, values: Tensor, shape: Shape) -> Csr:
    require_tensor("indptr", indptr, dtypes.INTEGRAL)
    require_tensor("indices", indices, dtypes.INTEGRAL)
    require_tensor("values", values)
    require_ndim("values", values, 1)
    require_shape("indices", indices.layout.spec, values.shape)
    require_shape("indptr", indptr.layout.spec, (_matrix_shape(shape)[0] + 1,))
    return indptr, indices, values, _matrix_shape(shape)


def _matrix_shape(shape: Shape) -> Shape:
    extents = integers("shape", shape)
    if len(extents) != 2 or min(extents) < 0:
        raise ValueError(f"shape is {shape}; expected (rows, columns)")
    return extents


def coo_to_csr(indices: Tensor, values: Tensor, shape: Shape) -> Csr:
    rows, columns = (bind(prims.checked_ids, indices[:, k], count=shape[k]) for k in (0, 1))
    order = xp.argsort(rows * shape[1] + columns)
    starts = xp.searchsorted(rows[order], xp.arange(shape[0] + 1, device=values.device))
    return cast(starts, indices.dtype), indices[order, 1], values[order], shape


@operator()
def dense_to_sparse_coo(tensor: Tensor) -> Coo:
    """The non-zero elements of a matrix: (int32 indices, values, shape)."""
    require_ndim("tensor", tensor, 2)
    rows, columns = xp.nonzero(tensor)
    return cast(xp.stack([rows, columns], 1), dtypes.int32), tensor[rows, columns], tensor.shape


@operator()
def dense_to_sparse_csr(tensor: Tensor) -> Csr:
    """The non-zero elements of a matrix: (int32 indptr, int32 indices, values, shape)."""
    indices, values, shape = dense_to_sparse_coo(tensor)
    starts = xp.cumulative_sum(xp.count_nonzero(tensor, 1), include_initial=True)
    return cast(starts, dtypes.int32), indices[:, 1], values, shape


@operator()
def csr_to_coo(tensor: Csr) -> Coo:
    """The same entries in the same order. Waits to check `indptr`."""
    if not isinstance(tensor, list | tuple) or len(tensor) != 4:
        raise TypeError(f"tensor is a {type(tensor).__name__}; expected a CSRTensor")
    indptr, indices, values, shape = checked_csr(*tensor)
    if (indptr[0] != 0) | (indptr[-1] != len(values)) | xp.any(indptr[1:] < indptr[:-1]):
        raise ValueError(f"indptr is not in order; expected it to rise from 0 to {len(values)}")
    rows = xp.searchsorted(indptr[1:], xp.arange(len(values), device=values.device), "right")
    return xp.stack([cast(rows, indices.dtype), indices], 1), values, shape
