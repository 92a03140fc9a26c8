"""Gets glibc to give freed memory back to the host. With another C library, this does nothing."""

import ctypes

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def use_one_heap() -> None:
    """Call before threads start. Each would get a heap whose free end `trim_heap` cannot reach."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.mallopt(_M_ARENA_MAX, 1)
        # As high as glibc would raise them. Lower, NumPy's temporaries fault in afresh each time.
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)


def trim_heap() -> None:
    """glibc keeps freed blocks of up to 32 MiB unless it is asked."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
