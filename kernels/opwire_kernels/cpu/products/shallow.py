"""Plans csrc/kernels/products/shallow.c."""

from opwire.prims import dtypes
from opwire.prims.layout import Layout
from opwire_kernels.cpu.native import GRAIN, Constants, FusedOps, ceil_div, launch, share
from opwire_kernels.cpu.nests import nest
from opwire_kernels.cpu.products.contraction import PANEL
from opwire_kernels.cpu.products.matrices import leading_axes
from opwire_kernels.cpu.staging import plain, staged
from opwire_kernels.table import Plan

_GANG = Constants("shallow").GANG
# With no more elements in a panel than this, a tile takes longer to start than to sum.
_MOST_IN_PANEL = 192
# Each gang of rows reads all of the right operand, so that should fit the second-level cache.
_MOST_HELD = 2**16


def plan_shallow(x1: Layout, x2: Layout, out: Layout, epilogue: FusedOps) -> Plan | None:
    """For a large float32 result with long rows, whose sums have few terms."""
    (rows, columns), terms = out.shape[-2:], x1.shape[-1]
    is_shallow = terms * PANEL <= _MOST_IN_PANEL and terms * columns <= _MOST_HELD
    is_large = rows >= 4 * _GANG and columns >= 4 * PANEL and out.size >= GRAIN
    if not (is_shallow and is_large and out.dtype is dtypes.float32 and out.contiguous):
        return None
    b = plain(x2, keeps_strides=x2.strides[-1] == 1)
    if (batch := nest(out.shape[:-2], (leading_axes(x1), leading_axes(b)))) is None:
        return None
    cost = 2 + epilogue.cost
    chunk, tasks = share(batch.size * ceil_div(rows, _GANG), cost * _GANG * columns)
    fields = {"rows": rows, "columns": columns, "terms": terms, "chunk": chunk}
    fields |= {"row_step": x1.strides[-2], "a_step": x1.strides[-1], "b_step": b.strides[-2]}
    multiply = launch(
        "shallow_product", tasks, cost * out.size, batch=batch.packed, epilogue=epilogue, **fields
    )
    plan = Plan(lambda a, b, *, out, operands=(): multiply(a, b, out, operands))
    return staged(plan, (x1, x2, out), (x1, b, out))
