"""Plans the blocks of csrc/kernels/cells.h."""

from typing import Any

from opwire.prims.dtypes import DType
from opwire_kernels.cpu.native import Constants, ceil_div, launch, share
from opwire_kernels.cpu.nests import in_precision, lanes_of
from opwire_kernels.table import Plan

LARGEST_CELL = Constants("cells").MOST_RUN


def plan_cells(kernel: str, real: DType, size: int, cell: int, cost: int, **fields: Any) -> Plan:
    """For `size` elements in cells of `cell`, which each cost as much as `cost` moves."""
    lanes = lanes_of(real)
    most = LARGEST_CELL // cell
    # Runs of whole vectors are transposed with no masks.
    run = cell * min(most // lanes * lanes or most, ceil_div(size, cell * lanes))
    chunk, tasks = share(ceil_div(size, run * lanes), cost * run * lanes)
    name = in_precision(kernel, real)
    return Plan(launch(name, tasks, cost * size, size=size, run=run, chunk=chunk, **fields))
