"""bfloat16 products on CPUs that multiply pairs of them at twice float32's rate.

Two neighbours along the summed axis share a 32-bit word, which the kernels move as a float32.
The sums are float32. The instruction takes subnormal inputs and sums as zero.
"""

from collections.abc import Callable, Sequence

from opwire.prims import dtypes
from opwire.prims.layout import Layout, dense, strided
from opwire_kernels.cpu.copying import plan_copy
from opwire_kernels.cpu.native import MULTIPLIES_PAIRS, NEST_RANK, launch, share
from opwire_kernels.cpu.nests import nest


def can_pair(x: Layout, axis: int) -> bool:
    fits = x.ndim <= NEST_RANK and x.shape[axis] % 2 == 0
    return MULTIPLIES_PAIRS and x.dtype is dtypes.bfloat16 and fits


def words_in_place(x: Layout, axis: int) -> Layout | None:
    """The layout of the words, if its pairs lie side by side already."""
    shape = _changed(x.shape, axis, x.shape[axis] // 2)
    strides = _changed(x.strides, axis, 2 * x.strides[axis])
    if x.strides[axis] != 1 or any(n > 1 and s % 2 for n, s in zip(shape, strides, strict=True)):
        return None
    return strided(dtypes.float32, shape, tuple(stride // 2 for stride in strides))


def paired(x: Layout, axis: int) -> tuple[Layout, Callable[..., object]]:
    """The layout of the words, and the function that makes them."""
    shape = _changed(x.shape, axis, x.shape[axis] // 2)
    strides = _changed(x.strides, axis, 2 * x.strides[axis])
    words = dense(dtypes.float32, shape)
    if (already := words_in_place(x, axis)) and (plan := plan_copy(already, out=words)):
        return words, plan.run
    loops = nest(shape, (strided(x.dtype, shape, strides), words))
    assert loops is not None
    chunk, tasks = share(words.size, multiple=64)
    fields = {"chunk": chunk, "gap": x.strides[axis], "loops": loops.packed}
    return words, launch("pair_up", tasks, words.size, **fields)


def _changed(values: Sequence[int], axis: int, value: int) -> tuple[int, ...]:
    return (*values[:axis], value, *values[axis + 1 :])
