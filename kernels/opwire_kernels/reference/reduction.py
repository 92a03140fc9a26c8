import math

import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, Shape
from opwire_kernels.arrays import Array, store, widened
from opwire_kernels.reference.stoppable import reduced
from opwire_kernels.table import kernel, wide_copies


def _total_dtype(dtype: DType) -> DType:
    # NumPy adds one by one across rows and in a scan, and a long float32 sum would drift or stall.
    return dtypes.promote_types(dtype, dtypes.float64) if dtype in dtypes.INEXACT else dtype


def _wide_result(_x: Layout, *, out: Layout, **_: object) -> int:
    return 4 * out.nbytes


@kernel(prims.reduce_sum, temporaries=_wide_result)
def reduce_sum(x: Array, *, out: Array, axes: Shape) -> None:
    store(out, reduced(np.add, x, axes, _total_dtype(x.dtype)))


@kernel(prims.reduce_mean, temporaries=_wide_result)
def reduce_mean(x: Array, *, out: Array, axes: Shape) -> None:
    count = math.prod(x.shape[axis] for axis in axes)
    np.divide(reduced(np.add, x, axes, _total_dtype(x.dtype)), count, out=out, casting="unsafe")


@kernel(prims.reduce_prod, temporaries=_wide_result)
def reduce_prod(x: Array, *, out: Array, axes: Shape) -> None:
    store(out, reduced(np.multiply, x, axes, _total_dtype(x.dtype)))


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


def _running_bytes(x: Layout, **_: object) -> int:
    return x.size * _total_dtype(x.dtype).itemsize


def _scan(primitive: Primitive, ufunc: np.ufunc) -> None:
    @kernel(primitive, temporaries=_running_bytes)
    def scan(x: Array, *, out: Array, axis: int) -> None:
        totals = x.astype(_total_dtype(x.dtype))
        store(out, ufunc.accumulate(totals, axis, totals.dtype, totals))


_scan(prims.cumulative_sum, np.add)
_scan(prims.cumulative_prod, np.multiply)


@kernel(prims.running_extreme, temporaries=wide_copies(3))
def running_extreme(x: Array, *, out: Array, axis: int, largest: bool) -> None:
    x = widened(x)
    leads = (x == (np.maximum if largest else np.minimum).accumulate(x, axis)) | (x != x)
    positions = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis))
    np.maximum.accumulate(leads * positions, axis, out=out)
