import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout
from opwire_kernels.arrays import Array, store
from opwire_kernels.table import kernel


def _running_dtype(dtype: DType) -> DType:
    # Terms are added one by one, so a long float32 sum would drift or stall.
    return dtypes.promote_types(dtype, dtypes.float64) if dtype in dtypes.INEXACT else dtype


def _running_bytes(x: Layout, **_: object) -> int:
    return x.size * _running_dtype(x.dtype).itemsize


def _scan(primitive: Primitive, ufunc: np.ufunc) -> None:
    @kernel(primitive, temporaries=_running_bytes)
    def scan(x: Array, *, out: Array, axis: int) -> None:
        totals = x.astype(_running_dtype(x.dtype))
        store(out, ufunc.accumulate(totals, axis, totals.dtype, totals))


_scan(prims.cumulative_sum, np.add)
_scan(prims.cumulative_prod, np.multiply)
