"""Stacks of matrices as a contraction."""

from typing import Any

from opwire.prims.layout import Layout, dense, strided
from opwire_kernels.cpu.native import NEST_RANK, ceil_div
from opwire_kernels.cpu.products.contraction import Contraction, Loop, merged, plan_contraction
from opwire_kernels.table import Plan


def leading_axes(matrices: Layout) -> Layout:
    return strided(matrices.dtype, matrices.shape[:-2], matrices.strides[:-2])


def plan_matrices(
    a: Layout,
    b: Layout,
    out: Layout,
    *,
    packs: bool = True,
    bias: Layout | None = None,
    **settings: Any,
) -> Plan | None:
    """`a` is of words, which may each hold several terms.

    A bias has a word for each row, unless `bias` says how it lies.
    """
    leading = out.shape[:-2]
    biases = (bias or dense(out.dtype, (*a.shape[:-1], 1))).broadcast(out.shape)
    strides = [leading_axes(x).broadcast(leading).strides for x in (a, b, out)]
    axes = list(map(Loop, leading, *strides, biases.strides))
    # Products with the same `b` are one tall product.
    batch, rows = merged([x for x in axes if x.b]), [x for x in axes if not x.b]
    rows = merged(
        [*rows, Loop(out.shape[-2], a.strides[-2], 0, out.strides[-2], biases.strides[-2])]
    )
    if max(len(batch), len(rows)) > NEST_RANK:
        return None
    columns = [Loop(out.shape[-1], 0, b.strides[-1], out.strides[-1], biases.strides[-1])]
    terms = [Loop(a.shape[-1], a.strides[-1], ceil_div(b.shape[-2], a.shape[-1]) * b.strides[-2])]
    problem = Contraction(batch, rows, columns, terms, b.dtype, out, gap=b.strides[-2], **settings)
    return plan_contraction(problem, packs=packs and not batch)
