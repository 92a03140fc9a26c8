"""Plans padding.c: the image that a convolution reads, inside its border of zeros."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from opwire.prims import dtypes
from opwire.prims.layout import Layout, Shape, dense, strided
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.native import LANES, launch, share
from opwire_kernels.cpu.nests import ELEMENT_TYPES
from opwire_kernels.cpu.products.contraction import ALIASING_FLOATS
from opwire_kernels.cpu.staging import aligned, wrapped
from opwire_kernels.cpu.windows import WindowAxis
from opwire_kernels.table import Plan

# Fewer channels than this do not fill enough lanes to be kept last.
_LEAST_CHANNELS = LANES // 2


class Bordered(NamedTuple):
    """A float32 image, and the function that makes it unless it is the operand itself."""

    layout: Layout
    fill: Callable[..., object] | None = None

    def feeding(self, plan: Plan) -> Plan:
        """Make the image from the first input, then run `plan` on it."""
        if (fill := self.fill) is None:
            return plan
        start = aligned(plan.scratch)

        def after_filling(inner: Callable[..., object]) -> Callable[..., object]:
            def run(x: Array, *others: Array, scratch: Array, **rest: object) -> None:
                image = scratch[start:]
                fill(x, image)
                inner(image, *others, scratch=scratch, **rest)

            return run

        # Whole vectors are read from the end of it.
        size = start + 4 * (self.layout.highest + 1 + 2 * LANES)
        return wrapped(plan, after_filling)._replace(scratch=size)


def has_channels_last(x: Layout) -> bool:
    return x.strides[1] == 1 and x.shape[1] >= _LEAST_CHANNELS


def bordered(
    x: Layout, before: Sequence[int], extents: Shape, *, channels_last: bool, always: bool = False
) -> Bordered:
    """`x` from `before` ahead of its start, over `extents`. Only `always` ensures the order."""
    fits = not any(before) and all(n <= most for n, most in zip(extents, x.shape[2:], strict=True))
    if fits and x.dtype is dtypes.float32 and not always:
        return Bordered(x)
    samples, channels = x.shape[:2]
    order = (0, *range(2, x.ndim), 1) if channels_last else tuple(range(x.ndim))
    skew = LANES if channels_last and channels % ALIASING_FLOATS == 0 else 0
    whole = dense(dtypes.float32, (samples, channels + skew, *extents), order)
    pads = (0, 0, *before)
    axes = [
        WindowAxis(x.shape[n], whole.shape[n], pad=pads[n], input_stride=x.strides[n])
        for n in order
    ]
    lines = whole.size // axes[-1].outputs
    chunk, tasks = share(lines, axes[-1].outputs)
    fields = {"rank": x.ndim, "type": ELEMENT_TYPES[x.dtype], "chunk": chunk, "lines": lines}
    fill = launch("pad_with_zeros", tasks, whole.size, axes=np.array(axes, np.int64), **fields)
    return Bordered(strided(dtypes.float32, (samples, channels, *extents), whole.strides), fill)
