"""Operators that make, copy, convert or rearrange elements."""

import numpy as np

import opwire.array_api as xp
from opwire import nn
from opwire.aclnn import table
from opwire.aclnn.descriptors import Number
from opwire.aclnn.ops.operands import ORDERED, common_dtype, converted, filled, with_axis
from opwire.aclnn.table import InOut, Out, operator
from opwire.array_api.arguments import at_least, wrap_axis
from opwire.array_api.promotion import cast, scalar
from opwire.array_api.tensor import Tensor
from opwire.array_api.views import sliced
from opwire.prims import dtypes
from opwire.prims.core import require_dtype, require_rank, require_shape
from opwire.prims.dtypes import DType
from opwire.prims.layout import Shape


@operator("copy", cast=table.Cast.ANY)
def InplaceCopy(selfRef: InOut, src: Tensor) -> Tensor:
    """src, broadcast and converted."""
    return xp.broadcast_to(cast(src, selfRef.dtype), selfRef.shape)


@operator("cast", cast=table.Cast.ANY)
def Cast(self: Tensor, dtype: DType, out: Out) -> Tensor:
    """self converted to `dtype`."""
    return cast(self, dtype)


@operator("zero")
def InplaceZero(selfRef: InOut) -> Tensor:
    """Zeros."""
    return xp.broadcast_to(scalar(0, selfRef.dtype), selfRef.shape)


@operator("fill_scalar")
def InplaceFillScalar(selfRef: InOut, value: Number) -> Tensor:
    """`value` in every element."""
    return filled(value, selfRef)


@operator("arange", cast=table.Cast.ANY)
def Arange(start: Number, end: Number, step: Number, out: Out) -> Tensor:
    """The numbers from `start` up to but not including `end`, `step` apart."""
    require_dtype("out", out.layout.spec, ORDERED)
    first, last, gap = start.value, end.value, step.value
    if not gap or not np.isfinite([first, last, gap]).all() or (last - first) * gap < 0:
        raise ValueError(f"step is {gap}; expected one that leads from {first} to {last}")
    numbers = xp.arange(first, last, gap)
    if numbers.size == out.size + 1 and end.dtype is dtypes.float32:
        # A program that counts in float32 may find one fewer.
        in_float32 = np.ceil((end.array - np.float32(first)) / np.float32(gap))
        numbers = numbers[: int(in_float32)]
    return numbers.reshape(out.shape) if numbers.size == out.size else numbers


@operator("cat", cast=table.Cast.SAFE)
def Cat(tensors: list[Tensor], dim: int, out: Out) -> Tensor:
    """The tensors joined along `dim`. One of shape (0,) is left out."""
    if not tensors:
        raise ValueError("tensors is empty; expected at least one")
    parts = [x for x in tensors if x.shape != (0,)] or tensors
    dtype = common_dtype(*tensors)
    return xp.concat([cast(x, dtype) for x in parts], wrap_axis(dim, parts[0].shape, name="dim"))


@operator("slice")
def Slice(self: Tensor, dim: int, start: int, end: int, step: int, out: Out) -> Tensor:
    """self[start:end:step] along `dim`."""
    axis = wrap_axis(dim, self.shape, name="dim")
    return self[(*[slice(None)] * axis, slice(start, end, at_least(1, "step", step)))]


@operator("permute")
def Permute(self: Tensor, dims: Shape, out: Out) -> Tensor:
    """self with its axes in the order `dims`."""
    return xp.permute_dims(self, dims)


def _tiled(x: Tensor, counts: Shape, out: Tensor, *, is_inner: bool) -> Tensor:
    """Each axis repeated `counts` times: its elements one by one if `is_inner`, else as a whole."""
    pairs = list(zip(x.shape, counts, strict=True))
    require_shape("out", out.layout.spec, tuple(n * count for n, count in pairs))
    order = 1 if is_inner else -1
    spaced = x.reshape([extent for n in x.shape for extent in (n, 1)[::order]])
    repeated = xp.broadcast_to(spaced, [extent for pair in pairs for extent in pair[::order]])
    return repeated.reshape(out.shape)


@operator("repeat")
def Repeat(self: Tensor, repeats: Shape, out: Out) -> Tensor:
    """self, tiled `repeats` times along each axis."""
    if len(repeats) < self.ndim or min(repeats, default=0) < 0:
        raise ValueError(
            f"repeats is {list(repeats)}; expected at least {self.ndim} counts, none negative"
        )
    return _tiled(
        xp.expand_dims(self, range(len(repeats) - self.ndim)), repeats, out, is_inner=False
    )


@operator("repeat_interleave")
def RepeatInterleaveIntWithDim(
    self: Tensor, repeats: int, dim: int, outputSize: int, out: Out
) -> Tensor:
    """Each element along `dim`, `repeats` times in a row. `outputSize` is that axis's extent."""
    axis = wrap_axis(dim, self.shape, name="dim")
    if outputSize != (extent := at_least(0, "repeats", repeats) * self.shape[axis]):
        raise ValueError(f"outputSize is {outputSize}; expected {extent}")
    counts = tuple(repeats if a == axis else 1 for a in range(self.ndim))
    return _tiled(self, counts, out, is_inner=True)


@operator("roll")
def Roll(x: Tensor, shifts: Shape, dims: Shape, out: Out) -> Tensor:
    """x, rotated along each of `dims`, or in row-major order if that is empty."""
    if len(shifts) != (count := len(dims) or 1):
        raise ValueError(f"shifts is {list(shifts)}; expected {count} of them")
    rolled = x if dims else x.reshape(x.size)
    for shift, dim in zip(shifts, dims or (0,), strict=True):
        rolled, axis = with_axis(rolled, dim)
        rolled = xp.roll(rolled, shift, axis)
    return rolled.reshape(x.shape)


@operator("constant_pad_nd")
def ConstantPadNd(self: Tensor, pad: Shape, value: Number, out: Out) -> Tensor:
    """self, padded by a pair of amounts for each axis from the last. A negative amount crops."""
    if len(pad) % 2 or len(pad) > 2 * self.ndim:
        raise ValueError(f"pad is {list(pad)}; expected pairs, for at most {self.ndim} axes")
    padded, fill = self, converted(value, self.dtype)
    for axis, before, after in zip(range(self.ndim)[::-1], pad[::2], pad[1::2], strict=False):
        extent = self.shape[axis]
        if extent + min(before, 0) + min(after, 0) < 0:
            raise ValueError(f"pad is {list(pad)}, which crops more than shape {self.shape} has")
        padded = sliced(padded, axis, max(-before, 0), extent + min(after, 0))
        if max(before, after) > 0:
            start, end = (
                xp.broadcast_to(fill, (*padded.shape[:axis], max(n, 0), *padded.shape[axis + 1 :]))
                for n in (before, after)
            )
            padded = xp.concat([start, padded, end], axis)
    return padded


@operator("reflection_pad1d")
def ReflectionPad1d(self: Tensor, padding: Shape, out: Out) -> Tensor:
    """The last axis of (N, C, L) or (C, L), mirrored about its ends."""
    require_rank("self", self.layout.spec, 2, 3)
    if len(padding) != 2 or max(padding) >= self.shape[-1] or 0 in self.shape[-2:]:
        raise ValueError(
            f"padding is {list(padding)} for shape {self.shape}; "
            "expected 2 amounts below the last extent, and no empty axis but N"
        )
    return nn.pad(self, padding, "reflect")


@operator("tril", in_place=True)
def Tril(self: Tensor, diagonal: int, out: Out) -> Tensor:
    """Each matrix, with zeros above a diagonal."""
    return xp.tril(self, diagonal)


@operator("triu", in_place=True)
def Triu(self: Tensor, diagonal: int, out: Out) -> Tensor:
    """Each matrix, with zeros below a diagonal."""
    return xp.triu(self, diagonal)
