"""Copying and reshaping. Every result is a new tensor, unless it is written in place."""

from collections.abc import Sequence
from typing import Any

import opwire.array_api as xp
from opwire.array_api.arguments import at_least, integer, integers, wrap_axes
from opwire.array_api.promotion import tensor
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank, require_same_dtype, require_shape
from opwire.torch_npu.operands import target
from opwire.torch_npu.signatures import operator
from opwire.torch_npu.tensors.formats import BLOCK
from opwire.torch_npu.type_codes import INT4, dtype_argument

__all__ = [
    "copy_memory_",
    "npu_broadcast",
    "npu_confusion_transpose",
    "npu_dtype_cast",
    "npu_indexing",
    "npu_pad",
    "npu_reshape",
    "npu_slice",
    "npu_stride_add",
    "npu_transpose",
    "one_",
]


@operator(writes="self")
def one_(self: Tensor) -> Tensor:
    """Set every element to 1, in place."""
    return target("self", self).fill(1)


@operator(writes="self", spelled={"dst": "self"})
def copy_memory_(self: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    """Copy `src` into `self`, which has the same dtype and shape."""
    src = tensor(src, target("self", self))
    require_same_dtype(self=self.layout.spec, src=src.layout.spec)
    require_shape("src", src.layout.spec, self.shape)
    return self.fill(src)


@operator()
def npu_dtype_cast(self: Tensor, dtype: Any, input_dtype: Any = None) -> Tensor:
    """A copy in another dtype. Floats become integers by truncation.

    int4 comes as uint8, with two neighbours along the last axis in each, the first in its low bits.
    """
    x = tensor(self)
    dtype_argument("input_dtype", input_dtype, x.dtype)
    if dtype is None or dtype_argument("dtype", dtype, *dtypes.BY_NAME.values(), INT4) is not INT4:
        return xp.astype(x, dtype_argument("dtype", dtype))
    if not x.ndim or x.shape[-1] % 2:
        raise ValueError(f"self has shape {x.shape}; expected int4 rows of an even length")
    nibbles = xp.astype(xp.astype(x, dtypes.int32) & 15, dtypes.uint8)
    return nibbles[..., ::2] | (nibbles[..., 1::2] << 4)


def _permuted(x: Tensor, perm: Sequence[int]) -> Tensor:
    axes = wrap_axes(perm, x.shape, name="perm")
    if len(axes) != x.ndim:
        raise ValueError(f"perm is {perm}; expected each axis of shape {x.shape} once")
    return xp.permute_dims(x, axes)


@operator(out="out")
def npu_transpose(self: Tensor, perm: Sequence[int], require_contiguous: bool = True) -> Tensor:
    """A copy whose axis i is axis `perm[i]` of `self`."""
    return _permuted(tensor(self), perm).copy()


@operator(out="out")
def npu_broadcast(self: Tensor, size: Sequence[int]) -> Tensor:
    """A copy broadcast to `size`."""
    self, shape = tensor(self), integers("size", size)
    pairs = zip(self.shape[::-1], shape[::-1], strict=False)
    if len(shape) < self.ndim or any(have not in (1, wanted) for have, wanted in pairs):
        raise ValueError(f"size is {size}; expected one that shape {self.shape} broadcasts to")
    return xp.broadcast_to(self, shape).copy()


@operator(out="out")
def npu_reshape(self: Tensor, shape: Sequence[int], can_refresh: bool = False) -> Tensor:
    """A copy in another shape, in row-major order."""
    return xp.reshape(self, shape, copy=True)


@operator()
def npu_confusion_transpose(
    self: Tensor, perm: Sequence[int], shape: Sequence[int], transpose_first: bool
) -> Tensor:
    """Permute and then reshape, or reshape and then permute."""
    if transpose_first:
        return _permuted(tensor(self), perm).reshape(shape, copy=True)
    return npu_transpose(xp.reshape(self, shape), perm)


@operator(out="out")
def npu_slice(self: Tensor, offsets: Sequence[int], size: Sequence[int]) -> Tensor:
    """The block of shape `size` that starts at `offsets`."""
    self, starts, shape = tensor(self), integers("offsets", offsets), integers("size", size)
    if not len(starts) == len(shape) == self.ndim or any(
        not 0 <= start <= start + n <= extent
        for start, n, extent in zip(starts, shape, self.shape, strict=True)
    ):
        raise ValueError(
            f"offsets is {offsets} and size is {size}; expected a block inside shape {self.shape}"
        )
    return self[tuple(slice(at, at + n) for at, n in zip(starts, shape, strict=True))].copy()


@operator(out="out")
def npu_indexing(
    self: Tensor,
    begin: Sequence[int],
    end: Sequence[int],
    strides: Sequence[int],
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    """A strided slice, as TensorFlow's. Bit i of each mask applies to item i of the lists."""
    lists = integers("begin", begin), integers("end", end), integers("strides", strides)
    if len(set(map(len, lists))) > 1:
        raise ValueError(f"begin, end and strides are {lists}; expected lists of one length")
    key: list[Any] = []
    for position, (start, stop, step) in enumerate(zip(*lists, strict=True)):
        bit = 1 << position
        if not step:
            raise ValueError(f"strides is {strides}; expected no zero")
        if integer("ellipsis_mask", ellipsis_mask) & bit:
            if ... in key:
                raise ValueError(f"ellipsis_mask is {ellipsis_mask}; expected one bit at most")
            key.append(...)
        elif integer("new_axis_mask", new_axis_mask) & bit:
            key.append(None)
        elif integer("shrink_axis_mask", shrink_axis_mask) & bit:
            key.append(start)
        else:
            low = None if integer("begin_mask", begin_mask) & bit else start
            key.append(slice(low, None if integer("end_mask", end_mask) & bit else stop, step))
    return tensor(self)[tuple(key)].copy()


@operator()
def npu_pad(input: Tensor, paddings: Sequence[int]) -> Tensor:
    """Pad with zeros. `paddings` is before and after for each axis, starting at axis 0."""
    x, widths = tensor(input), integers("paddings", paddings)
    if len(widths) > 2 * x.ndim or min(widths, default=0) < 0:
        raise ValueError(
            f"paddings is {paddings}; expected up to {2 * x.ndim} integers, each 0 or more"
        )
    widths += (0,) * (2 * x.ndim - len(widths))
    return xp.pad(x, list(zip(widths[::2], widths[1::2], strict=True)) or 0)


def _channel_blocks(x: Tensor, name: str, offset: int, count: int) -> Tensor:
    start, length = at_least(0, name, offset) * BLOCK, count * BLOCK
    if start + length >= x.shape[1] + BLOCK:
        raise ValueError(
            f"{name} is {offset} and c1_len is {count}; "
            f"expected blocks of {BLOCK} within the {x.shape[1]} channels"
        )
    part = x[:, start : start + length]
    return part if part.shape[1] == length else npu_pad(part, (0, 0, 0, length - part.shape[1]))


@operator(spelled={"x1": "self", "x2": "other"})
def npu_stride_add(self: Tensor, other: Tensor, offset1: int, offset2: int, c1_len: int) -> Tensor:
    """Add `c1_len` blocks of 16 channels, which start at a block of each (N, C, ...) input."""
    self, other, count = tensor(self, other), tensor(other, self), at_least(0, "c1_len", c1_len)
    require_same_dtype(self=self.layout.spec, other=other.layout.spec)
    require_rank("self", self.layout.spec, 2)
    require_rank("other", other.layout.spec, 2)
    require_shape("other", other.layout.spec, (self.shape[0], other.shape[1], *self.shape[2:]))
    first = _channel_blocks(self, "offset1", offset1, count)
    return first + _channel_blocks(other, "offset2", offset2, count)
