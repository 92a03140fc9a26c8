"""Plans cholesky.c, for matrices so small that a call of LAPACK outweighs them."""

import numpy as np

from opwire import prims
from opwire.prims.layout import Layout
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.native import Constants, launch, share
from opwire_kernels.cpu.staging import plain, staged
from opwire_kernels.table import Plan, tuned

_C = Constants("cholesky")


@tuned(prims.cholesky)
def _cholesky(x: Layout, *, out: Layout) -> Plan | None:
    if (n := x.shape[-1]) > _C.MOST_ROWS:
        return None
    count, cost = x.size // n**2, 32 * n + n**3
    chunk, tasks = share(count, cost)
    kernel = f"cholesky_{plain(x).dtype.name}"
    factorise = launch(kernel, tasks, count * cost, n=n, count=count, chunk=chunk)

    def run(x: Array, *, out: Array) -> None:
        failed = np.zeros(1, np.int32)
        factorise(x, out, failed)
        if failed[0]:
            raise np.linalg.LinAlgError("Matrix is not positive definite")

    return staged(Plan(run), (x, out), (plain(x), plain(out)))
