import math

import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire.prims.layout import Layout, Shape
from opwire_kernels.arrays import Array, store
from opwire_kernels.reference.stoppable import reduced
from opwire_kernels.table import kernel, wide_copies


def _total(ufunc: np.ufunc, x: Array, axes: Shape) -> Array:
    # Across rows NumPy adds one by one, and a long float32 sum would drift or stall.
    wide = dtypes.promote_types(x.dtype, dtypes.float64) if x.dtype in dtypes.INEXACT else x.dtype
    return reduced(ufunc, x, axes, wide)


def _wide_result(_x: Layout, *, out: Layout, **_: object) -> int:
    return 4 * out.nbytes


@kernel(prims.reduce_sum, temporaries=_wide_result)
def reduce_sum(x: Array, *, out: Array, axes: Shape) -> None:
    store(out, _total(np.add, x, axes))


@kernel(prims.reduce_mean, temporaries=_wide_result)
def reduce_mean(x: Array, *, out: Array, axes: Shape) -> None:
    count = math.prod(x.shape[axis] for axis in axes)
    np.divide(_total(np.add, x, axes), count, out=out, casting="unsafe")


@kernel(prims.reduce_prod, temporaries=_wide_result)
def reduce_prod(x: Array, *, out: Array, axes: Shape) -> None:
    store(out, _total(np.multiply, x, axes))


def _exact(primitive: Primitive, ufunc: np.ufunc) -> None:
    kernel(primitive)(lambda x, *, out, axes: reduced(ufunc, x, axes, out=out))


_exact(prims.reduce_max, np.maximum)
_exact(prims.reduce_min, np.minimum)
_exact(prims.reduce_all, np.logical_and)
_exact(prims.reduce_any, np.logical_or)


def _axis_moved_last(x: Layout, *, out: Layout, axis: int) -> int:
    is_last = x.contiguous and math.prod(x.shape[axis + 1 :]) == 1
    return out.nbytes if is_last else wide_copies(2)(x, out=out)


@kernel(prims.argmax, temporaries=_axis_moved_last)
def argmax(x: Array, *, out: Array, axis: int) -> None:
    out[...] = x.argmax(axis, keepdims=True)


@kernel(prims.argmin, temporaries=_axis_moved_last)
def argmin(x: Array, *, out: Array, axis: int) -> None:
    out[...] = x.argmin(axis, keepdims=True)
