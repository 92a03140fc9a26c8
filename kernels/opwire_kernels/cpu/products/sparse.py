"""Plans csrc/kernels/products/sparse.c."""

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.native import checked, launch, share
from opwire_kernels.cpu.nests import ELEMENT_TYPES, NEST_DTYPES
from opwire_kernels.cpu.staging import in_order, plain, staged
from opwire_kernels.reference.indexing import check_unless_negative
from opwire_kernels.reference.products import require_csr
from opwire_kernels.table import Plan, tuned


@tuned(prims.csr_matmul)
def _csr_matmul(*inputs: Layout, out: Layout) -> Plan | None:
    if out.dtype is not dtypes.float32:
        return None
    entries, depth, (rows, columns) = inputs[0].size, inputs[3].shape[0], out.shape
    cost = (entries + rows) * (columns // 2 + 8)
    chunk, tasks = share(rows, cost // rows)
    sizes = {"rows": rows, "columns": columns, "depth": depth, "entries": entries}
    multiply = launch("csr_matmul", tasks, cost, chunk=chunk, **sizes)

    def run(values: Array, indices: Array, pointers: Array, b: Array, *, out: Array) -> None:
        require_csr(indices, pointers, depth)
        multiply(values, indices, pointers, b, out)

    operands = (*inputs, out)
    return staged(Plan(run, temporaries=rows), operands, [plain(x) for x in operands])


@tuned(prims.embedding_bag)
def _embedding_bag(table: Layout, weights: Layout, ids: Layout, *, out: Layout) -> Plan | None:
    if table.dtype not in NEST_DTYPES:
        return None
    (rows, choices), (depth, columns) = ids.shape, table.shape
    chunk, tasks = share(rows, choices * columns)
    sizes = {"rows": rows, "columns": columns, "depth": depth, "choices": choices}
    kind = ELEMENT_TYPES[table.dtype]
    add_up = launch("embedding_bag", tasks, out.size * choices, chunk=chunk, type=kind, **sizes)
    run = checked(add_up, lambda _table, _weights, ids, **_: check_unless_negative(ids, depth))
    operands = (table, weights, ids, out)
    return staged(Plan(run), operands, [in_order(x, (0, 1)) for x in operands])
