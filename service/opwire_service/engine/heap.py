"""Gets glibc to give freed memory back to the host. With another C library, this does nothing."""

import ctypes

_LIBC = ctypes.CDLL(None)
_M_ARENA_MAX = -8


def use_one_heap() -> None:
    """Call before threads start. Each would get a heap whose free end `trim_heap` cannot reach."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.mallopt(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    """glibc keeps freed blocks of up to 32 MiB unless it is asked."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
