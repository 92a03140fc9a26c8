"""Plans csrc/kernels/layers/rotary.c."""

from opwire import prims
from opwire.prims.layout import Layout, axes_by_stride
from opwire_kernels.cpu.native import launch, share
from opwire_kernels.cpu.nests import NEST_DTYPES, nest
from opwire_kernels.table import Plan, tuned


@tuned(prims.rotary_embedding)
def _rotary_embedding(*inputs: Layout, out: Layout, interleaved: bool) -> Plan | None:
    operands, length = [x.broadcast(out.shape) for x in (*inputs, out)], out.shape[-1]
    if out.dtype not in NEST_DTYPES or any(x.strides[-1] != 1 for x in operands):
        return None
    rows = nest(out.shape, operands, (axis for axis in axes_by_stride(out) if axis < out.ndim - 1))
    if rows is None:
        return None
    chunk, tasks = share(rows.size, 2 * length)
    fields = {"chunk": chunk, "length": length, "interleaved": interleaved, "rows": rows.packed}
    return Plan(launch("rotary_embedding", tasks, 2 * out.size, **fields))
