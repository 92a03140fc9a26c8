"""What CuPy's own functions ask of a card: memory from the current allocator, and alignment."""

import threading
import weakref
from contextlib import contextmanager

import numpy as np
import scipy.fft

from simulated import memory
from simulated.streams import current_stream

_chosen = threading.local()
# While it is set, the driver has no memory left for these functions' temporaries.
exhausted = threading.Event()


class CuFFTError(RuntimeError):
    def __init__(self, result):
        super().__init__(f"result {result}")
        self.result = result


def malloc_async(size):
    stream = current_stream().ptr
    if exhausted.is_set() and getattr(_chosen, "allocator", None):
        raise memory.CUDARuntimeError(2)
    owned = memory.UnownedMemory(memory.malloc_async(size, stream), size, None, 0)
    weakref.finalize(owned, memory.free_async, owned.ptr, stream).atexit = False
    return memory.MemoryPointer(owned, 0)


@contextmanager
def using_allocator(allocator):
    _chosen.allocator = allocator
    try:
        yield
    finally:
        _chosen.allocator = None


def argsort(x, kind):
    _chosen.allocator(8 * x.size)
    return np.argsort(np.asarray(x), kind=kind)


def transform(method, args, kwargs):
    x, *rest = args
    if method.__name__ == "rfftn" and x.flags.forc and x.data.ptr % (2 * x.itemsize):
        raise CuFFTError(4)  # CUFFT_INVALID_VALUE
    _chosen.allocator(x.nbytes)
    with scipy.fft.set_backend("scipy", only=True):
        return method(np.asarray(x), *rest, **kwargs)
