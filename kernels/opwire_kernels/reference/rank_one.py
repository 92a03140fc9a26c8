from opwire import prims
from opwire_kernels.arrays import Array, store, widened
from opwire_kernels.table import kernel, wide_copies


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
