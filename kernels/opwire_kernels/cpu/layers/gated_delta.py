"""Plans csrc/kernels/layers/gated_delta.c."""

import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.native import launch
from opwire_kernels.cpu.staging import plain, staged
from opwire_kernels.reference.products import group_slices
from opwire_kernels.table import Plan, tuned


@tuned(prims.gated_delta)
def _gated_delta(*inputs: Layout, out: tuple[Layout, Layout], keeps_all: bool) -> Plan | None:
    if out[0].dtype is not dtypes.float32 or not out[1].contiguous:
        return None
    (tokens, shared, depth), (_, heads, width) = inputs[0].shape, out[0].shape
    sizes = {"shared": shared, "heads": heads, "width": width, "depth": depth}
    step = launch(
        "gated_delta", inputs[6].size * heads, out[0].size * depth, keeps_all=keeps_all, **sizes
    )

    def run(*arrays: Array, out: tuple[Array, Array]) -> None:
        groups = group_slices(arrays[6], tokens)
        for result in out[: 1 + keeps_all]:
            result[groups[-1]] = 0
        step(*arrays[:6], np.array([rows.start for rows in groups], np.int64), *out)

    operands = (*inputs, out[0])
    return staged(Plan(run), operands, [*map(plain, inputs[:6]), inputs[6], plain(out[0])])
