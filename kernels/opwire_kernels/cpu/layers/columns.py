"""Plans columns.c: normalisation whose innermost axis is not a long reduced one.

C makes the passes over the data. NumPy works out the few values that each column needs.
"""

import math
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from opwire.prims import dtypes
from opwire.prims.layout import Layout, Shape, axes_by_stride
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.native import GRAIN, THREADS, ceil_div, launch
from opwire_kernels.cpu.nests import ALL_ELEMENT_TYPES, in_precision, lanes_of
from opwire_kernels.cpu.staging import in_order, staged
from opwire_kernels.table import Plan

_LEAST_ROWS = 32
# One pass gives a variance if the square of the mean is at most this many times it.
_MOST_CANCELLED = 8


class Columns:
    """`x`, as it lies in memory, seen as (samples, rows, width), with the rows all reduced."""

    def __init__(self, x: Layout, axes: Shape, row_axes: list[int]) -> None:
        self._order = axes_by_stride(x)
        before = self._order[: self._order.index(row_axes[0])]
        self._axes, self._wide = axes, dtypes.accumulator(x.dtype)
        self._rows = math.prod(x.shape[axis] for axis in row_axes)
        self._samples = math.prod(x.shape[axis] for axis in before)
        self._width = x.size // self._rows // self._samples
        # That of a value for each sample and column: as its axes are numbered, and as they lie.
        self._shape = tuple(1 if axis in row_axes else n for axis, n in enumerate(x.shape))
        self._lying = tuple(self._shape[axis] for axis in self._order)
        self._restore = tuple(map(self._order.index, range(x.ndim)))
        self._restore_stacked = (0, *(axis + 1 for axis in self._restore))
        self._count = math.prod(x.shape[axis] for axis in axes)
        wanted = ceil_div(max(1, min(2 * THREADS, x.size // (2 * GRAIN))), self._samples)
        part = ceil_div(self._rows, wanted)
        self._parts = ceil_div(self._rows, part)
        sizes = {"rows": self._rows, "width": self._width, "part": part, "parts": self._parts}
        sizes["type"] = ALL_ELEMENT_TYPES[x.dtype]
        work = (self._samples * self._parts, x.size)
        sums, affine = (in_precision(name, x.dtype) for name in ("column_sums", "column_affine"))
        self._sums = [launch(sums, *work, squares=n, **sizes) for n in (0, 1)]
        sizes["samples"] = self._samples
        self._affine = [launch(affine, *work, adds=n, **sizes) for n in (0, 1)]
        per_column = 16 * self._parts + 24 * self._wide.itemsize
        self._temporaries = per_column * self._samples * self._width

    @classmethod
    def of(cls, x: Layout, axes: Shape, parameters: Sequence[Layout]) -> "Columns | None":
        """None unless `x` has many rows, which the parameters do not span, and wide ones."""
        shapes = [(1,) * (x.ndim - each.ndim) + each.shape for each in parameters]
        order = [axis for axis in axes_by_stride(x) if x.shape[axis] > 1]
        runs = groupby(order, lambda a: a in axes and all(shape[a] == 1 for shape in shapes))
        row_axes = next((list(run) for is_rows, run in runs if is_rows), None)
        if row_axes is None:
            return None
        inner = order[order.index(row_axes[-1]) + 1 :]
        columns = cls(x, axes, row_axes)
        has_kept = any(axis not in axes for axis in inner)
        fits = has_kept and columns._width >= lanes_of(x.dtype) and columns._rows >= _LEAST_ROWS
        return columns if fits else None

    def normalize(self, *operands: Layout, eps: float, center: bool) -> Plan:
        def run(x: Array, weight: Array, bias: Array, *, out: tuple[Array, Array, Array]) -> None:
            result, mean, variance = out
            first, second = self._totals(self._column_sums(None, x, 0), self._axes) / self._count
            mean[...] = first if center else 0
            lost = first * first if center else 0
            second -= lost
            if center and not ((lost <= _MOST_CANCELLED * second) & (second < np.inf)).all():
                second = self._totals(self._column_sums(None, x, mean), self._axes)[1] / self._count
            variance[...] = second
            self._affine[0](
                x, x, self._tables(mean, weight / np.sqrt(variance + eps), bias), result
            )

        return self._staged(Plan(run), operands, full=(0, 3))

    def jacobian(self, *operands: Layout, eps: float, center: bool, transposed: bool) -> Plan:
        def run(
            t: Array, x: Array, mean: Array, variance: Array, weight: Array, *, out: Array
        ) -> None:
            sums, scale = self._scaled_sums(t, x, mean, variance, eps)
            before, after = (weight, scale) if transposed else (1, scale * weight)
            tables = self._projection(sums, mean, scale, before, after, center)
            self._affine[1](t, x, tables, out)

        return self._staged(Plan(run), operands, full=(0, 1, 5))

    def backward(self, *operands: Layout, shared: Shape, eps: float, center: bool) -> Plan:
        def run(*inputs: Array, out: tuple[Array, Array, Array]) -> None:
            t, x, mean, variance, weight = inputs
            sums, scale = self._scaled_sums(t, x, mean, variance, eps)
            out[2][...], out[1][...] = self._totals(sums, shared)
            tables = self._projection(sums, mean, scale, weight, scale, center)
            self._affine[1](t, x, tables, out[0])

        return self._staged(Plan(run), operands, full=(0, 1, 5))

    def parameter_gradients(self, *operands: Layout, eps: float) -> Plan:
        def run(
            t: Array, x: Array, mean: Array, variance: Array, *, out: tuple[Array, Array]
        ) -> None:
            sums, _ = self._scaled_sums(t, x, mean, variance, eps)
            out[1][...], out[0][...] = self._totals(sums, self._axes)

        return self._staged(Plan(run), operands, full=(0, 1))

    def _scaled_sums(
        self, t: Array, x: Array, mean: Array, variance: Array, eps: float
    ) -> tuple[Array, Array]:
        """Each column's sums of `t` and of `t` times the standardized `x`; and that one's scale."""
        sums, scale = self._column_sums(t, x, mean), 1 / np.sqrt(variance + eps)
        sums[1] *= scale
        return sums, scale

    def _projection(
        self,
        sums: Array,
        mean: Array,
        scale: Array,
        before: Array | int,
        after: Array,
        center: bool,
    ) -> Array:
        """The tables that give after · J(before · t), where `scale` is left out of J."""
        offset, slope = self._totals(sums * before, self._axes) * (after / -self._count)
        return self._tables(mean, slope * scale, offset if center else 0, before * after)

    def _staged(self, plan: Plan, operands: Sequence[Layout], full: Shape) -> Plan:
        planned = [in_order(x, self._order) if at in full else x for at, x in enumerate(operands)]
        return staged(plan._replace(temporaries=self._temporaries), operands, planned)

    def _tables(self, *values: Array | float) -> Array:
        tables = np.empty((len(values), *self._lying), self._wide)
        for table, value in zip(tables, values, strict=True):
            table.transpose(self._restore)[...] = value
        return tables

    def _column_sums(self, t: Array | None, x: Array, shift: Array | float) -> Array:
        """The kernel's two sums, stacked."""
        sums = np.empty((self._samples, self._parts, 2, self._width))
        self._sums[t is None](x if t is None else t, x, self._tables(shift), sums)
        totals: Array = np.add.reduce(sums, 1).swapaxes(0, 1).reshape(2, *self._lying)
        return totals.transpose(self._restore_stacked)

    def _totals(self, stacked: Array, axes: Shape) -> Array:
        return np.add.reduce(stacked, tuple(axis + 1 for axis in axes), keepdims=True)
