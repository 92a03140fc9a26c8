from opwire import prims
from opwire_kernels.arrays import Array, store
from opwire_kernels.errors import id_error, probability_error
from opwire_kernels.table import kernel


@kernel(prims.checked_ids)
def checked_ids(ids: Array, *, out: Array, count: int) -> None:
    for value in (int(ids.min()), int(ids.max())):
        if not 0 <= value < count:
            raise id_error(value, count)
    store(out, ids)


@kernel(prims.checked_probabilities)
def checked_probabilities(x: Array, *, out: Array) -> None:
    for value in (float(x.min()), float(x.max())):
        if not 0 <= value <= 1:
            raise probability_error(value)
    store(out, x)


@kernel(prims.frozen)
def frozen(x: Array, *, out: Array) -> None:
    store(out, x)
