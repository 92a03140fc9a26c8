"""Storage formats. A format is a label on a buffer; the blocked layouts are made on export."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import opwire.array_api as xp
from opwire.array_api.arguments import integer, integers
from opwire.array_api.functions.creation import dtype_or
from opwire.array_api.promotion import tensor
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.layout import Shape
from opwire.torch_npu.operands import target
from opwire.torch_npu.signatures import operator
from opwire.torch_npu.type_codes import INT4, dtype_argument

__all__ = [
    "Format",
    "empty_with_format",
    "from_storage",
    "get_npu_format",
    "npu_format_cast",
    "npu_format_cast_",
    "to_storage",
]

BLOCK = 16


class Format(IntEnum):
    """The vendor's format numbers."""

    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NC1HWC0_C04 = 12
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47


_ROW_MAJOR = (Format.UNDEFINED, Format.NCHW, Format.ND, Format.NCDHW, Format.NC, Format.NCL)


def _format(name: str, value: Tensor | int, shape: Shape) -> Format:
    """The format that a tensor of `shape` takes when asked for a number, or another's format."""
    number = get_npu_format(value) if isinstance(value, Tensor) else integer(name, value)
    if number not in list(Format):
        raise ValueError(f"{name} is {number}; expected one of {[int(x) for x in Format]}")
    if number in (Format.NC1HWC0, Format.FRACTAL_Z) and len(shape) > 4:
        raise ValueError(f"{name} is {number}, for up to 4 axes; the shape is {shape}")
    return Format.ND if number == Format.FRACTAL_NZ and len(shape) < 2 else Format(number)


def _labelled(x: Tensor, label: Format) -> Tensor:
    x.buffer.storage_format = (x.shape, int(label))
    return x


def _recast(name: str, x: Tensor, value: Tensor | int) -> Format:
    wanted = _format(name, value, x.shape)
    unblocked = wanted is Format.ND and x.ndim == 4 and get_npu_format(x) == Format.NC1HWC0
    return Format.NCHW if unblocked else wanted


def _check_block_dtypes(customize_dtype: Any, input_dtype: Any) -> None:
    for name, dtype in (("customize_dtype", customize_dtype), ("input_dtype", input_dtype)):
        if dtype is not None:
            dtype_argument(name, dtype, *dtypes.BY_NAME.values(), INT4)


@operator(spelled={"x": "self"})
def get_npu_format(self: Tensor) -> int:
    """The format number. Until it is cast, a tensor has 0 if 4-D, 30 if 5-D, and otherwise 2."""
    x = tensor(self)
    label = x.buffer.storage_format
    # Programs view a weight in the shape of its blocks, and expect it to keep its format.
    if label is not None and (label[0] == x.shape or (label[1], x.ndim) == (Format.FRACTAL_NZ, 5)):
        return label[1]
    return int({4: Format.NCHW, 5: Format.NCDHW}.get(x.ndim, Format.ND))


@operator(spelled={"dst": "acl_format"})
def npu_format_cast(
    self: Tensor, acl_format: Tensor | int, *, customize_dtype: Any = None, input_dtype: Any = None
) -> Tensor:
    """A copy that reports a format: a number, or that of another tensor.

    On Ascend the two dtypes choose the size of a block. A label has none, so they change nothing.
    """
    _check_block_dtypes(customize_dtype, input_dtype)
    self = tensor(self)
    return _labelled(self.copy(), _recast("acl_format", self, acl_format))


@operator(writes="self", spelled={"acl_format": "src"})
def npu_format_cast_(
    self: Tensor, src: Tensor | int, *, customize_dtype: Any = None, input_dtype: Any = None
) -> Tensor:
    """Make `self` report a format: a number, or that of another tensor."""
    _check_block_dtypes(customize_dtype, input_dtype)
    return _labelled(self, _recast("src", target("self", self), src))


@operator(unsupported="base_addr_aligned_kb")
def empty_with_format(
    size: Sequence[int],
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: bool | None = None,
    acl_format: int = 2,
    base_addr_aligned_kb: int | None = None,
) -> Tensor:
    """A tensor in a format, with unspecified values. "npu" names the current device."""
    shape = integers("size", size)
    label = _format("acl_format", acl_format, shape)
    if label in (Format.ND, Format.NCHW):
        label = Format.NCHW if len(shape) == 4 else Format.ND
    if layout is not None and not str(layout).endswith("strided"):
        raise ValueError(f"layout is {layout!r}; expected None or strided")
    context = None if str(device).partition(":")[0] == "npu" else device
    return _labelled(xp.empty(shape, dtype_or(dtype, dtypes.float32), device=context), label)


class _Blocking(NamedTuple):
    """Seen as `logical`, each axis is cut into (blocks, block), and those go in `order`."""

    logical: Shape
    block: Shape
    order: Shape
    stored: Shape

    @property
    def split(self) -> Shape:
        pairs = zip(self.logical, self.block, strict=True)
        return tuple(n for extent, block in pairs for n in (-(-extent // block), block))

    @property
    def padded(self) -> Shape:
        return tuple(n + -n % block for n, block in zip(self.logical, self.block, strict=True))


def _blocking(label: Format, shape: Shape, itemsize: int) -> _Blocking:
    def blocks(extent: int, block: int = BLOCK) -> int:
        return -(-extent // block)

    if label in _ROW_MAJOR:
        return _Blocking((math.prod(shape),), (1,), (0, 1), shape)
    if label is Format.FRACTAL_NZ:
        (*batch, rows, columns), width = shape, 2 * BLOCK if itemsize == 1 else BLOCK
        stored = (*batch, blocks(columns, width), blocks(rows), BLOCK, width)
        logical = (math.prod(batch), rows, columns)
        return _Blocking(logical, (1, BLOCK, width), (0, 1, 4, 2, 3, 5), stored)
    if label is Format.NDC1HWC0 and len(shape) == 5:
        n, c, d, h, w = shape
        stored = (n, d, blocks(c), h, w, BLOCK)
        return _Blocking((n, c, d, h * w), (1, BLOCK, 1, 1), (0, 1, 4, 5, 2, 6, 7, 3), stored)
    if label not in (Format.NC1HWC0, Format.FRACTAL_Z):
        raise ValueError(
            f"acl_format is {int(label)} for shape {shape}; expected a row-major format, "
            "NC1HWC0 (3), FRACTAL_Z (4), FRACTAL_NZ (29), or NDC1HWC0 (32) with 5 axes"
        )
    n, c, h, w = shape if len(shape) == 4 else (1, *shape, 1, 1, 1)[:4]
    if label is Format.NC1HWC0:
        stored = (n, blocks(c), h, w, BLOCK)
        return _Blocking((n, c, h * w), (1, BLOCK, 1), (0, 1, 2, 4, 5, 3), stored)
    stored = (blocks(c) * h * w, blocks(n), BLOCK, BLOCK)
    return _Blocking((n, c, h * w), (BLOCK, BLOCK, 1), (2, 4, 5, 0, 1, 3), stored)


@operator()
def to_storage(x: Tensor, acl_format: int | None = None) -> Tensor:
    """The elements of `x` as a device would store them, in its format or in the one given.

    The result has the storage shape, padded with zeros; `.numpy().tobytes()` gives its bytes.
    """
    x = tensor(x)
    label = _format("acl_format", x if acl_format is None else acl_format, x.shape)
    plan = _blocking(label, x.shape, x.itemsize)
    widths = [(0, whole - n) for whole, n in zip(plan.padded, plan.logical, strict=True)]
    padded = xp.pad(x.reshape(plan.logical), widths)
    return padded.reshape(plan.split).transpose(plan.order).reshape(plan.stored, copy=True)


@operator()
def from_storage(storage: Tensor, size: Sequence[int], acl_format: int) -> Tensor:
    """The tensor of shape `size`, in a format, whose stored elements are `storage`.

    `storage` has the storage shape or is flat, as `numpy.frombuffer` gives it.
    """
    storage, shape = tensor(storage), integers("size", size)
    label = _format("acl_format", acl_format, shape)
    plan = _blocking(label, shape, storage.itemsize)
    if storage.shape not in (plan.stored, (math.prod(plan.stored),)):
        raise ValueError(f"storage has shape {storage.shape}; expected {plan.stored}, or that flat")
    blocks = storage.reshape([plan.split[axis] for axis in plan.order])
    padded = xp.moveaxis(blocks, range(blocks.ndim), plan.order).reshape(plan.padded)
    return _labelled(padded[tuple(map(slice, plan.logical))].reshape(shape, copy=True), label)
