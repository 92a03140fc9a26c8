import math
from collections.abc import Sequence
from typing import Any

from opwire import prims
from opwire.prims.core import broadcast_shapes
from opwire.prims.layout import Layout, Shape, axes_by_stride, dense
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.cells import plan_cells
from opwire_kernels.cpu.layers.columns import Columns
from opwire_kernels.cpu.native import LANES, NEST, THREADS, ceil_div, launch, share
from opwire_kernels.cpu.nests import ALL_ELEMENT_TYPES, Nest, in_precision, lanes_of, nest
from opwire_kernels.cpu.staging import plain, staged
from opwire_kernels.table import Plan, plan_call, tuned

# Reading in runs shorter than this costs more than a transposition does.
_LEAST_RUN = 64
# How many sets add to one part of a parameter's gradient.
_MOST_TERMS = 256


def _kept_and_reduced(operands: Sequence[Layout], axes: Shape) -> tuple[Nest, Nest] | None:
    """Loops over the other axes and over `axes`, in the first operand's memory order."""
    x, order = operands[0], axes_by_stride(operands[0])
    kept = nest(x.shape, operands, (axis for axis in order if axis not in axes))
    reduced = nest(x.shape, operands, (axis for axis in order if axis in axes))
    return (kept, reduced) if kept and reduced else None


def _in_long_runs(operands: Sequence[Layout], axes: Shape) -> list[Layout]:
    """The operands, or row-major ones if their runs along `axes` are strided or short."""
    x = operands[0]
    loops = nest(x.shape, operands, (axis for axis in axes_by_stride(x) if axis in axes))
    if loops and set(loops.loops[0][1]) == {1} and loops.loops[0][0] >= _LEAST_RUN:
        return list(operands)
    return [each if each.contiguous else plain(each) for each in operands]


def _by_sets(kernel: str, kept: Nest, reduced: Nest, multiple: int = 1, **fields: Any) -> Plan:
    chunk, tasks = share(kept.size, 3 * reduced.size, multiple)
    loops = {"kept": kept.packed, "reduced": reduced.packed}
    return Plan(launch(kernel, tasks, 3 * kept.size * reduced.size, chunk=chunk, **loops, **fields))


def _short_rows(x: Layout, weight: Layout, bias: Layout, axes: Shape, **fields: Any) -> Plan | None:
    """For row-major data in short rows, which all have the same parameters."""
    loops = _kept_and_reduced((x, weight, bias), axes)
    if not loops or any(len(each.loops) > 1 for each in loops):
        return None
    (rows, down), (length, (step, *along)) = (each.loops[0] for each in loops)
    if step != 1 or length > 4 * lanes_of(x.dtype) or (rows > 1 and down != (length, 0, 0)):
        return None
    fields |= {"type": ALL_ELEMENT_TYPES[x.dtype], "weight_step": along[0], "bias_step": along[1]}
    return plan_cells("normalize_cells", x.dtype, x.size, length, 3, length=length, **fields)


@tuned(prims.normalize)
def _normalize(
    x: Layout, weight: Layout, bias: Layout, *, out: tuple[Layout, ...], axes: Shape, **fields: Any
) -> Plan | None:
    if columns := Columns.of(x, axes, (weight, bias)):
        return columns.normalize(x, weight, bias, out[0], **fields)
    is_row_major = x.contiguous and out[0].contiguous
    if is_row_major and (plan := _short_rows(x, weight, bias, axes, **fields)):
        return plan
    source, result = _in_long_runs((x, out[0]), axes)
    # They are read again for each set, so one copy saves many scattered reads.
    parameters = [each if each.contiguous else plain(each) for each in (weight, bias)]
    if not (loops := _kept_and_reduced((source, result, *parameters, *out[1:]), axes)):
        return None
    plan = _by_sets(in_precision("normalize", x.dtype), *loops, **fields)
    return staged(plan, (x, weight, bias, out[0]), (source, *parameters, result))


@tuned(prims.normalize_jacobian)
def _normalize_jacobian(*inputs: Layout, out: Layout, axes: Shape, **fields: Any) -> Plan | None:
    (_, x, _, _, weight), actual = inputs, (*inputs, out)
    if columns := Columns.of(x, axes, (weight,)):
        return columns.jacobian(*actual, **fields)
    planned, loops = _jacobian_loops(actual, axes, dense(weight.dtype, ()))
    if not loops:
        return None
    kernel = in_precision("normalize_jacobian", x.dtype)
    project = _by_sets(kernel, *loops, parameters=0, **fields).run
    # With no parameters there are no sums, so any array stands for them.
    return staged(Plan(lambda *inputs, out: project(*inputs, out, out)), actual, planned)


def _jacobian_loops(
    operands: Sequence[Layout], axes: Shape, sums: Layout
) -> tuple[list[Layout], tuple[Nest, Nest] | None]:
    """The layouts in which the kernel takes the operands of `normalize_jacobian`, and its loops."""
    t, x, mean, variance, weight, out = operands
    x, t, out = _in_long_runs((x, t, out), axes)
    if mean is not variance:
        shape = broadcast_shapes(mean.shape, variance.shape)
        mean, variance = (
            each if each.contiguous and each.shape == shape else dense(each.dtype, shape)
            for each in (mean, variance)
        )
    loops = _kept_and_reduced((x, out, weight, t, mean, sums), axes)
    return [t, x, mean, variance, weight, out], loops


@tuned(prims.normalize_backward)
def _normalize_backward(
    *inputs: Layout, out: tuple[Layout, Layout, Layout], axes: Shape, shared: Shape, **fields: Any
) -> Plan | None:
    _, x, _, _, weight = inputs
    actual, sums = (*inputs, out[0]), out[1]
    if columns := Columns.of(x, axes, (weight, sums)):
        return columns.backward(*actual, shared=shared, **fields)
    planned, loops = _jacobian_loops(actual, axes, sums)
    if not loops:
        return _backward_in_two_steps(inputs, out, axes, shared, **fields)
    kept, reduced = loops
    _, (_, _, weight_step, _, _, sums_step) = reduced.loops[0]
    if sums_step != 1 and (sums_step or weight_step):
        return _backward_in_two_steps(inputs, out, axes, shared, **fields)
    repeats = math.prod(x.shape[axis] for axis in shared if axis not in axes)
    # Each task's sums are cleared and added up, so that there are few tasks.
    tasks = min(share(kept.size, 3 * reduced.size)[1], 2 * THREADS)
    chunk = ceil_div(kept.size, max(tasks, ceil_div(repeats, _MOST_TERMS)))
    parts = ceil_div(kept.size, chunk)
    fields |= {"chunk": chunk, "transposed": True, "kept": kept.packed, "reduced": reduced.packed}
    kernel = in_precision("normalize_jacobian", x.dtype)
    project = launch(kernel, parts, 3 * x.size, parameters=sums.size, **fields)
    work = (ceil_div(sums.size, NEST.BLOCK), parts * sums.size)
    add_parts = launch(in_precision("add_parts", x.dtype), *work, parts=parts, parameters=sums.size)

    def run(*arrays: Array, out: tuple[Array, Array, Array], scratch: Array) -> None:
        project(*arrays, out[0], scratch)
        add_parts(scratch, out[1:])

    return staged(Plan(run, 2 * parts * sums.nbytes), actual, planned)


def _backward_in_two_steps(
    inputs: Sequence[Layout], out: tuple[Layout, ...], axes: Shape, shared: Shape, **fields: Any
) -> Plan:
    attrs = {"axes": axes, "transposed": True, **fields}
    of_x = plan_call(prims.normalize_jacobian, inputs, out[:1], attrs)
    attrs = {"axes": shared, "eps": fields["eps"]}
    of_rest = plan_call(prims.standardize_transpose, inputs[:4], out[1:], attrs)

    def run(*arrays: Array, out: tuple[Array, Array, Array], **lent: Array) -> None:
        of_x.run(*arrays, out=out[0], **(lent if of_x.scratch else {}))
        of_rest.run(*arrays[:4], out=out[1:], **(lent if of_rest.scratch else {}))

    return Plan(run, max(of_x.scratch, of_rest.scratch), max(of_x.temporaries, of_rest.temporaries))


@tuned(prims.standardize_transpose)
def _standardize_transpose(
    *inputs: Layout, out: tuple[Layout, Layout], axes: Shape, eps: float
) -> Plan | None:
    t, x, mean, variance = inputs
    if down := Columns.of(x, axes, (mean, variance)):
        return down.parameter_gradients(*inputs, out[0], eps=eps)
    loops = _kept_and_reduced((x, *out, t, mean, variance), axes)
    if not loops or out[0].strides != out[1].strides:
        return None
    (width, (kept_step, *_)), (length, (reduced_step, *_)) = (each.loops[0] for each in loops)
    columns = width > 1 and (abs(kept_step) < abs(reduced_step) or length == 1)
    # Wide strips of columns keep the reads long.
    multiple = ceil_div(loops[0].size, THREADS * LANES) * LANES if columns else 1
    kernel = in_precision("standardize_transpose", x.dtype)
    return _by_sets(kernel, *loops, multiple, columns=columns, eps=eps)
