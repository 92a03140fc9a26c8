"""Plans csrc/kernels/layers/recurrent.c."""

from typing import Any

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout
from opwire.prims.recurrent import CELLS
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.native import GRAIN, LANES, THREADS, Constants, ceil_div, launch
from opwire_kernels.cpu.products.contraction import PANEL
from opwire_kernels.cpu.staging import aligned, plain, staged
from opwire_kernels.table import Packing, Plan, tuned

# The plan's arrays, in its order.
_ARRAYS = (
    *("sequence", "weight", "initial", "bias", "mask"),
    *("history", "gates", "drive", "carried", "scratch", "panels"),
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
    fields = dict(
        cell=Constants("recurrent").of(cell),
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
        # One share to a thread, so that it finds its weights in its own cache at the next step.
        shares=max(1, min(THREADS, panels, step_cost // GRAIN)),
        slope=slope,
    )
    cost = steps * step_cost + weight.size
    usual, packed = (launch(kernel, 1, cost, is_packed=flag, **fields) for flag in (False, True))
    fill = launch("pack_recurrent", 1, weight.size, is_packed=False, **fields)
    order, state_bytes = (*given, *out), aligned(4 * batch * hidden)

    def arranged(arrays: dict[str, Array], other: Array) -> list[Array]:
        return [arrays.get(name, other) for name in _ARRAYS]

    def run(*operands: Array, out: tuple[Array, Array], scratch: Array) -> None:
        arrays = dict(zip(order, (*operands, *out), strict=True))
        usual(*arranged(arrays | {"panels": scratch[state_bytes:]}, scratch))

    def run_packed(*operands: Array, out: tuple[Array, Array], scratch: Array) -> None:
        arrays = dict(zip(order, (*operands, *out), strict=True))
        packed(*arranged(arrays | {"panels": arrays["weight"]}, scratch))

    def pack(weight: Array, *, out: Array) -> None:
        fill(*arranged({"weight": weight}, out))

    packing = Packing(names.index("weight"), kernel, 4 * panel_room, pack, run_packed)
    plan = Plan(run, state_bytes + packing.nbytes, packing=packing)
    planned = [x if name == "weight" else plain(x) for name, x in given.items()]
    # The outputs need no staging, which the same layout on both sides says.
    return staged(plan, (*inputs, gates), (*planned, gates))


@tuned(prims.recur)
def _recur(*inputs: Layout, out: tuple[Layout, Layout], **attrs: Any) -> Plan | None:
    names = ("sequence", "initial", "weight", "bias", "mask")
    return _plan("recur", names, inputs, {"history": out[0], "gates": out[1]}, **attrs)


@tuned(prims.recur_cotangent)
def _recur_cotangent(*inputs: Layout, out: tuple[Layout, Layout], **attrs: Any) -> Plan | None:
    names = ("sequence", "weight", "history", "gates", "mask")
    return _plan("recur_cotangent", names, inputs, {"drive": out[0], "carried": out[1]}, **attrs)
