import numpy as np

from opwire import prims
from opwire_kernels.arrays import Array, store, widened
from opwire_kernels.reference.stoppable import checked
from opwire_kernels.table import kernel, wide_copies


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
