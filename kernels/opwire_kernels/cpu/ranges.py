"""Plans csrc/kernels/ranges.c."""

from opwire import prims
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout
from opwire_kernels.cpu.native import KERNELS, launch, share
from opwire_kernels.table import Plan, tuned


@tuned(prims.arange)
def _arange(start: Layout, _step: Layout, *, out: Layout, length: int, dtype: DType) -> Plan | None:
    if (kernel := f"arange_{start.dtype.name}_to_{dtype.name}") not in KERNELS:
        return None
    chunk, tasks = share(length, multiple=64)
    return Plan(launch(kernel, tasks, length, length=length, chunk=chunk))
