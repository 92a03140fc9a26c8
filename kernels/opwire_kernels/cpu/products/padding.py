"""Plans csrc/kernels/convolutions/padding.c: an operand as 32-bit words, inside any zeros."""

from collections.abc import Callable, Sequence

import numpy as np

from opwire.prims.layout import Layout, axes_by_stride
from opwire_kernels.cpu.native import ceil_div, launch, share
from opwire_kernels.cpu.nests import ELEMENT_TYPES
from opwire_kernels.cpu.windows import WindowAxis

# Axes are merged into lines of up to this many words, which leaves the threads enough to share.
_LONGEST_LINE = 4096


def _as_one(outer: WindowAxis, inner: WindowAxis) -> WindowAxis | None:
    count = inner.inputs
    is_whole = not inner.pad and inner.outputs == count and outer.outputs * count <= _LONGEST_LINE
    if not is_whole or outer.input_stride != count * inner.input_stride:
        return None
    return inner._replace(
        inputs=outer.inputs * count, outputs=outer.outputs * count, pad=outer.pad * count
    )


def plan_padding(
    x: Layout, out: Layout, before: Sequence[int], paired_axis: int | None = None
) -> Callable[..., object]:
    """Makes `out`, which has no gaps. Its words are float32, or pairs along `paired_axis`."""
    axes: list[WindowAxis] = []
    odd_axis = -1
    for axis in axes_by_stride(out):
        count, stride, pairs = x.shape[axis], x.strides[axis], axis == paired_axis
        words = WindowAxis(ceil_div(count, 1 + pairs), out.shape[axis], pad=before[axis])
        words = words._replace(input_stride=stride * (1 + pairs))
        if pairs and count % 2:
            odd_axis = len(axes)
        elif axes and words.inputs == words.outputs == 1 and not words.pad:
            continue
        elif odd_axis < len(axes) - 1 and (merged := _as_one(axes[-1], words)):
            axes[-1] = merged
            continue
        axes.append(words)
    lines = out.size // axes[-1].outputs
    chunk, tasks = share(lines, axes[-1].outputs)
    return launch(
        "pad_with_zeros",
        tasks,
        out.size,
        axes=np.array(axes, np.int64),
        rank=len(axes),
        type=ELEMENT_TYPES[x.dtype],
        pairs=paired_axis is not None,
        gap=x.strides[paired_axis or 0],
        odd_axis=odd_axis,
        chunk=chunk,
        lines=lines,
    )
