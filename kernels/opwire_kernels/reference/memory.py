import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, Shape, strided
from opwire_kernels.arrays import Array, array_over, store
from opwire_kernels.errors import id_error, probability_error
from opwire_kernels.table import kernel, wide_copies


@kernel(prims.copy)
@kernel(prims.frozen)
def copy(x: Array, *, out: Array) -> None:
    out[...] = x


@kernel(prims.cast)
def cast(x: Array, *, out: Array, dtype: DType) -> None:
    drops_imaginary = x.dtype in dtypes.COMPLEX and dtype in dtypes.REAL | dtypes.FLOAT8
    store(out, x.real if drops_imaginary else x)


@kernel(prims.saturate, temporaries=wide_copies(3))
def saturate(x: Array, *, out: Array, dtype: DType) -> None:
    limits = np.iinfo(dtype)
    # The second bound is the last float32 below 2**31.
    clamped = np.clip(x.astype(np.float32), limits.min, min(limits.max, 2**31 - 128))
    store(out, np.rint(np.nan_to_num(clamped)))


def _counting_bytes(start: Layout, _step: Layout, *, length: int, **_: object) -> int:
    return length * start.dtype.itemsize


@kernel(prims.arange, temporaries=_counting_bytes)
def arange(start: Array, step: Array, *, out: Array, length: int, dtype: DType) -> None:
    values = np.arange(length, dtype=start.dtype)
    values *= step
    values += start
    values[0] = start  # 0·step is not 0 for an infinite step
    cast(values, out=out, dtype=dtype)


@kernel(prims.concat)
def concat(*arrays: Array, out: Array, axis: int) -> None:
    np.concatenate(arrays, axis, out=out)


@kernel(prims.view, temporaries=wide_copies(1))
def view(x: Array, *, out: Array, shape: Shape, strides: Shape, offset: int) -> None:
    out[...] = array_over(x.ravel().view(np.uint8), strided(x.dtype, shape, strides), offset)


def _row_major_copy_bytes(*_inputs: Layout, out: Layout, **_: object) -> int:
    return 0 if out.contiguous else out.nbytes


@kernel(prims.update_view, temporaries=_row_major_copy_bytes)
def update_view(x: Array, values: Array, *, out: Array, strides: Shape, offset: int) -> None:
    result = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
    result[...] = x
    memory = result.reshape(-1).view(np.uint8)
    array_over(memory, strided(x.dtype, values.shape, strides), offset)[...] = values
    if result is not out:
        out[...] = result


def check_ids(ids: Array, count: int) -> None:
    for value in (int(ids.min()), int(ids.max())):
        if not 0 <= value < count:
            raise id_error(value, count)


@kernel(prims.checked_ids)
def checked_ids(ids: Array, *, out: Array, count: int) -> None:
    check_ids(ids, count)
    store(out, ids)


@kernel(prims.checked_probabilities)
def checked_probabilities(x: Array, *, out: Array) -> None:
    for value in (float(x.min()), float(x.max())):
        if not 0 <= value <= 1:
            raise probability_error(value)
    store(out, x)


@kernel(prims.refuse_any)
def refuse_any(faults: Array, *, out: Array, message: str) -> None:
    if faults.any():
        raise ValueError(message)
    out[...] = False
