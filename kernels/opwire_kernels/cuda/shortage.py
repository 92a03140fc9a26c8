"""CuPy's libraries each report a lack of memory in their own way. The engine knows MemoryError."""

from collections.abc import Iterator
from contextlib import contextmanager

# The attribute that holds the status, and its value. By name, since CuPy loads them at first use.
_OUT_OF_MEMORY = {
    "CUDARuntimeError": ("status", 2),
    "CUDADriverError": ("status", 2),
    "CUBLASError": ("status", 3),
    "CUSOLVERError": ("status", 2),
    "CuFFTError": ("result", 2),
}


@contextmanager
def raising_memory_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        field = _OUT_OF_MEMORY.get(type(error).__name__)
        if field is None or getattr(error, field[0]) != field[1]:
            raise
        raise MemoryError(f"the GPU is out of memory ({error})") from None
