import math

import numpy as np
from scipy import sparse

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout
from opwire_kernels.arrays import Array, store, widened
from opwire_kernels.reference.stoppable import checked, matrix_product
from opwire_kernels.table import kernel, wide_copies


def _operand_copies(*inputs: Layout, out: Layout) -> int:
    if inputs[0].dtype in dtypes.HALF:
        return sum(2 * x.nbytes for x in (*inputs, out))
    return sum(x.nbytes for x in (*inputs, out) if not x.contiguous)


@kernel(prims.matmul, temporaries=_operand_copies)
def matmul(x1: Array, x2: Array, *, out: Array) -> None:
    if out.dtype in dtypes.HALF:
        store(out, matrix_product(widened(x1), widened(x2)))
    else:
        matrix_product(x1, x2, out)


@kernel(prims.biased_matmul, temporaries=_operand_copies)
def biased_matmul(x1: Array, x2: Array, bias: Array, *, out: Array) -> None:
    sums = matrix_product(widened(x1), widened(x2))
    sums += widened(bias)
    store(out, sums)


@kernel(prims.int8_matmul, temporaries=lambda x1, x2, out: 8 * (x1.size + x2.size + 2 * out.size))
def int8_matmul(x1: Array, x2: Array, *, out: Array) -> None:
    # float64 holds these sums exactly, and its product is far faster than that of integers.
    store(out, matrix_product(x1.astype(np.float64), x2.astype(np.float64)).astype(np.int64))


@kernel(prims.addr, temporaries=wide_copies(3))
def addr(
    column: Array,
    row: Array,
    alpha: Array,
    base: Array | None = None,
    beta: Array | None = None,
    *,
    out: Array,
) -> None:
    result = widened(alpha) * widened(column) * widened(row)
    if base is not None and beta is not None:
        result = result + widened(beta) * widened(base)
    store(out, result)


# Of one call of SciPy, which cannot be stopped.
_MOST_PRODUCTS, _LEAST_COLUMNS = 2**29, 32


def require_csr(indices: Array, pointers: Array, columns: int) -> None:
    if pointers[0] or pointers[-1] != len(indices) or (pointers[1:] < pointers[:-1]).any():
        raise ValueError(
            f"pointers runs from {pointers[0]} to {pointers[-1]}; "
            f"expected it to start at 0, never fall, and end at {len(indices)}"
        )
    for index in (indices.min(), indices.max()) if len(indices) else ():
        if not 0 <= index < columns:
            raise IndexError(f"indices holds {index}; expected at least 0 and below {columns}")


@kernel(prims.csr_matmul, temporaries=wide_copies(5))
def csr_matmul(values: Array, indices: Array, pointers: Array, b: Array, *, out: Array) -> None:
    # SciPy checks no bounds, so it gets copies that no other stream can change after the check.
    indices, pointers = indices.copy(), pointers.copy()
    require_csr(indices, pointers, len(b))
    matrix = sparse.csr_array((values, indices, pointers), (len(out), len(b)))
    step = max(_MOST_PRODUCTS // max(len(values), 1), _LEAST_COLUMNS)
    for start in checked(range(0, out.shape[1], step)):
        out[:, start : start + step] = matrix @ b[:, start : start + step]


def group_slices(ends: Array, rows: int) -> list[slice]:
    """The rows of each group, and then those after the last."""
    cuts = [0, *ends.tolist(), rows]
    if cuts != sorted(cuts):
        raise ValueError(f"the groups end at {cuts[1:-1]}; expected rising ends within {rows} rows")
    return list(map(slice, cuts, cuts[1:]))


def _product_into(out: Array, x1: Array, x2: Array) -> None:
    if x1.dtype == np.int8:
        int8_matmul(x1, x2, out=out)
    else:
        store(out, matrix_product(widened(x1), widened(x2)))


def _group_copies(*inputs: Layout, out: Layout, widens: bool) -> int:
    return 16 * sum(math.prod(x.shape[-2:]) for x in (*inputs, out))


@kernel(prims.grouped_matmul, temporaries=_group_copies)
def grouped_matmul(x1: Array, x2: Array, ends: Array, *, out: Array, widens: bool) -> None:
    *groups, spare = group_slices(ends, len(x1))
    out[spare] = 0
    for rows, matrix in zip(groups, x2, strict=True):
        if rows.start < rows.stop:
            _product_into(out[rows], x1[rows], matrix)


@kernel(prims.grouped_outer, temporaries=_group_copies)
def grouped_outer(x1: Array, x2: Array, ends: Array, *, out: Array, widens: bool) -> None:
    for rows, result in zip(group_slices(ends, len(x1)), out, strict=False):
        _product_into(result, x1[rows].T, x2[rows])


@kernel(prims.add_grouped_outer, temporaries=_group_copies)
def add_grouped_outer(
    base: Array, x1: Array, x2: Array, ends: Array, *, out: Array, widens: bool
) -> None:
    for rows, start, result in zip(group_slices(ends, len(x1)), base, out, strict=False):
        np.add(start, matrix_product(widened(x1[rows].T), widened(x2[rows])), out=result)
