"""The geometry of csrc/kernels/window.h."""

from typing import NamedTuple

from opwire.prims.layout import Layout, Shape
from opwire.prims.window import Padding
from opwire_kernels.cpu.native import LANES


class WindowAxis(NamedTuple):
    inputs: int = 1
    outputs: int = 1
    taps: int = 1
    step: int = 1
    gap: int = 1
    pad: int = 0
    input_stride: int = 0


def window_axes(
    x: Layout, out: Layout, window: Shape, stride: Shape, padding: Padding, dilation: Shape
) -> list[WindowAxis]:
    """Depth, height and width, of which the first may be stand-ins."""
    before = [pair[0] for pair in padding]
    real = zip(
        x.shape[2:], out.shape[2:], window, stride, dilation, before, x.strides[2:], strict=True
    )
    return [WindowAxis()] * (3 - len(window)) + [WindowAxis(*values) for values in real]


def has_channels_last(x: Layout) -> bool:
    """And enough of them for a kernel that has one in each lane."""
    return x.strides[1] == 1 and x.shape[1] >= LANES // 2 and not x.contiguous
