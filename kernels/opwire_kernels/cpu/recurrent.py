"""Plans csrc/kernels/recurrent.c."""

from typing import Any

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout
from opwire.prims.recurrent import CELLS
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.contraction import PANEL
from opwire_kernels.cpu.native import GRAIN, LANES, THREADS, ceil_div, launch
from opwire_kernels.cpu.staging import plain, staged
from opwire_kernels.table import Plan, tuned

# The plan's arrays, in its order.
_ARRAYS = (
    *("sequence", "weight", "initial", "bias", "mask"),
    *("history", "gates", "drive", "carried", "scratch"),
)


def _plan(
    kernel: str,
    names: tuple[str, ...],
    inputs: tuple[Layout, ...],
    out: dict[str, Layout],
    *,
    cell: str,
    slope: float,
    reset_first: bool,
    reverse: bool,
) -> Plan | None:
    """`names` are the plan's names for the inputs, of which the last, the mask, may be absent."""
    given = dict(zip(names, inputs, strict=False))
    weight, gates = given["weight"], (given | out)["gates"]
    if weight.dtype is not dtypes.float32 or not all(x.contiguous for x in out.values()):
        return None
    (steps, batch, _), hidden = gates.shape, weight.shape[0]
    row_step, column_step = weight.strides[:: 1 if kernel == "recur" else -1]
    panels = ceil_div(hidden, PANEL)
    panel_room = panels * PANEL * weight.shape[1]
    step_cost = batch * (weight.size // LANES + 4 * weight.shape[1])
    call = launch(
        kernel,
        1,
        steps * step_cost + weight.size,
        cell=list(CELLS).index(cell),
        **CELLS[cell]._asdict(),
        update=reset_first,
        reset=not reset_first,
        reverse=reverse,
        has_mask="mask" in given,
        steps=steps,
        batch=batch,
        hidden=hidden,
        row_step=row_step,
        column_step=column_step,
        block_step=hidden * weight.strides[1],
        panel_room=panel_room,
        # One share to a thread, so that it finds its weights in its own cache at the next step.
        shares=max(1, min(THREADS, panels, step_cost // GRAIN)),
        slope=slope,
    )
    order = (*given, *out)

    def run(*operands: Array, out: tuple[Array, Array], scratch: Array) -> None:
        arrays = dict(zip(order, (*operands, *out), strict=True))
        call(*[arrays.get(name, scratch) for name in _ARRAYS])

    planned = [x if name == "weight" else plain(x) for name, x in given.items()]
    # The outputs need no staging, which the same layout on both sides says.
    return staged(Plan(run, 4 * (panel_room + batch * hidden)), (*inputs, gates), (*planned, gates))


@tuned(prims.recur)
def _recur(*inputs: Layout, out: tuple[Layout, Layout], **attrs: Any) -> Plan | None:
    names = ("sequence", "initial", "weight", "bias", "mask")
    return _plan("recur", names, inputs, {"history": out[0], "gates": out[1]}, **attrs)


@tuned(prims.recur_cotangent)
def _recur_cotangent(*inputs: Layout, out: tuple[Layout, Layout], **attrs: Any) -> Plan | None:
    names = ("sequence", "weight", "history", "gates", "mask")
    return _plan("recur_cotangent", names, inputs, {"drive": out[0], "carried": out[1]}, **attrs)
