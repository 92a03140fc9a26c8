import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout
from opwire_kernels.arrays import Array, store, widened
from opwire_kernels.reference.stoppable import matrix_product
from opwire_kernels.table import kernel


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
