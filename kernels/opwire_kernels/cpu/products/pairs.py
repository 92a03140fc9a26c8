"""bfloat16 products on CPUs that multiply pairs of them at twice float32's rate.

Two neighbours along the summed axis share a 32-bit word, which the kernels move as a float32.
The sums are float32. The instruction takes subnormal inputs and sums as zero.
"""

from collections.abc import Callable, Sequence

from opwire.prims import dtypes
from opwire.prims.layout import Layout, dense, strided
from opwire_kernels.cpu.native import MULTIPLIES_PAIRS, NEST_RANK, ceil_div
from opwire_kernels.cpu.products.padding import plan_padding


def can_pair(x: Layout, axis: int, *, or_odd: bool = False) -> bool:
    """`or_odd` allows a last element whose partner is zero."""
    fits = x.ndim <= NEST_RANK and (x.shape[axis] % 2 == 0 or (or_odd and x.shape[axis] > 1))
    return MULTIPLIES_PAIRS and x.dtype is dtypes.bfloat16 and fits


def words_in_place(x: Layout, axis: int) -> Layout | None:
    """The layout of the words, if its pairs lie side by side already."""
    shape = _changed(x.shape, axis, x.shape[axis] // 2)
    strides = _changed(x.strides, axis, 2 * x.strides[axis])
    is_uneven = any(n > 1 and s % 2 for n, s in zip(shape, strides, strict=True))
    if x.strides[axis] != 1 or x.shape[axis] % 2 or is_uneven:
        return None
    return strided(dtypes.float32, shape, tuple(stride // 2 for stride in strides))


def paired(x: Layout, axis: int) -> tuple[Layout, Callable[..., object]]:
    """The layout of the words, and the function that makes them."""
    words = dense(dtypes.float32, _changed(x.shape, axis, ceil_div(x.shape[axis], 2)))
    return words, plan_padding(x, words, [0] * x.ndim, axis)


def _changed(values: Sequence[int], axis: int, value: int) -> tuple[int, ...]:
    return (*values[:axis], value, *values[axis + 1 :])
