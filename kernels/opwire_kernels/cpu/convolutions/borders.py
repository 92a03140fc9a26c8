"""The image that a convolution reads, inside its border of zeros."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opwire.prims import dtypes
from opwire.prims.layout import Layout, Shape, dense, strided
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.native import LANES, ceil_div
from opwire_kernels.cpu.products.contraction import ALIASING_FLOATS
from opwire_kernels.cpu.products.padding import plan_padding
from opwire_kernels.cpu.products.pairs import words_in_place
from opwire_kernels.cpu.staging import aligned, wrapped
from opwire_kernels.table import Plan

# Fewer channels than this do not fill enough lanes to be kept last.
_LEAST_CHANNELS = LANES // 2


class Bordered(NamedTuple):
    """An image of words, and the function that makes it unless it is the operand itself."""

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
    x: Layout,
    before: Sequence[int],
    extents: Shape,
    *,
    channels_last: bool,
    always: bool = False,
    paired_axis: int | None = None,
) -> Bordered:
    """`x` from `before` ahead of its start, over `extents`. Only `always` ensures the order.

    The words are float32, or else pairs of its samples or of its channels.
    """
    fits = not any(before) and all(n <= most for n, most in zip(extents, x.shape[2:], strict=True))
    words = x if paired_axis is None else words_in_place(x, paired_axis)
    if fits and words and words.dtype is dtypes.float32 and not always:
        return Bordered(words)
    samples, channels = (ceil_div(x.shape[axis], 1 + (axis == paired_axis)) for axis in (0, 1))
    order = (0, *range(2, x.ndim), 1) if channels_last else tuple(range(x.ndim))
    skew = LANES if channels_last and channels % ALIASING_FLOATS == 0 else 0
    whole = dense(dtypes.float32, (samples, channels + skew, *extents), order)
    fill = plan_padding(x, whole, (0, 0, *before), paired_axis)
    return Bordered(strided(dtypes.float32, (samples, channels, *extents), whole.strides), fill)
