from scipy import sparse

from opwire import prims
from opwire_kernels.arrays import Array
from opwire_kernels.reference.stoppable import checked
from opwire_kernels.table import kernel, wide_copies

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
