"""Sparse matrices."""

from typing import Any, Self

from opwire.array_api.catalog import BAD_ARGUMENT, name_error
from opwire.mindspore.dtype import Type
from opwire.mindspore.functions import sparse
from opwire.mindspore.functions.registry import OPERATORS
from opwire.mindspore.functions.scattering import scatter_nd
from opwire.mindspore.tensors import Tensor, lifted, unwrapped, wrapped
from opwire.prims.layout import Shape


class _Sparse:
    """The parts end with the values and the shape."""

    _parts: tuple[Any, ...]

    indices = property(lambda self: self._parts[-3])
    values = property(lambda self: self._parts[-2])
    shape = property(lambda self: self._parts[-1])
    dtype = property(lambda self: self.values.dtype)
    itemsize = property(lambda self: self.values.itemsize)
    size = property(lambda self: self.values.size, doc="How many entries are stored.")
    ndim = 2

    def __init__(self, check: Any, *parts: Any) -> None:
        try:
            self._parts = wrapped(check(*unwrapped(parts)))
        except BAD_ARGUMENT as error:
            name_error(error, f"mindspore.{type(self).__name__}")
            raise

    def to_tuple(self) -> tuple[Any, ...]:
        """The constructor's arguments."""
        return self._parts

    def _with_values(self, values: Tensor) -> Self:
        return type(self)(*self._parts[:-2], values, self.shape)

    def astype(self, dtype: Type) -> Self:
        return self._with_values(self.values.astype(dtype))

    def abs(self) -> Self:
        return self._with_values(abs(self.values))

    def __repr__(self) -> str:
        name = type(self).__name__
        return f"{name}(shape={list(self.shape)}, dtype={self.dtype}, size={self.size})"


class COOTensor(_Sparse):
    """A matrix stored as (row, column) pairs and the value at each."""

    def __init__(self, indices: Tensor, values: Tensor, shape: Shape) -> None:
        super().__init__(sparse.checked_coo, indices, values, shape)

    def to_dense(self) -> Tensor:
        """Repeated entries are summed."""
        return lifted(scatter_nd)(*self._parts)  # type: ignore[no-any-return]

    def to_csr(self) -> "CSRTensor":
        return CSRTensor(*lifted(sparse.coo_to_csr)(*self._parts))


class CSRTensor(_Sparse):
    """A matrix stored as where each row starts, and the column and value of each entry."""

    indptr = property(lambda self: self._parts[0])

    def __init__(self, indptr: Tensor, indices: Tensor, values: Tensor, shape: Shape) -> None:
        super().__init__(sparse.checked_csr, indptr, indices, values, shape)

    def to_dense(self) -> Tensor:
        return self.to_coo().to_dense()

    def to_coo(self) -> COOTensor:
        return csr_to_coo(self)


def dense_to_sparse_coo(tensor: Tensor) -> COOTensor:
    """The non-zero elements of a matrix, in row-major order."""
    return COOTensor(*lifted(OPERATORS["dense_to_sparse_coo"])(tensor))


def dense_to_sparse_csr(tensor: Tensor) -> CSRTensor:
    """The non-zero elements of a matrix."""
    return CSRTensor(*lifted(OPERATORS["dense_to_sparse_csr"])(tensor))


def csr_to_coo(tensor: CSRTensor) -> COOTensor:
    """The same entries in the same order."""
    parts = tensor.to_tuple() if isinstance(tensor, CSRTensor) else tensor
    return COOTensor(*lifted(OPERATORS["csr_to_coo"])(parts))
