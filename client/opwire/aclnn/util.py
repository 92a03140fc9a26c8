"""pyACL's `acl.util`: between Python's bytes and host pointers. These raise, having no status."""

from typing import Any

from opwire.aclnn.memory import HostPointer, host_bytes, memory_of
from opwire.array_api.arguments import integer
from opwire.array_api.catalog import api

__all__ = ["bytes_to_ptr", "ptr_to_bytes"]


@api("aclnn.util", served=False)
def bytes_to_ptr(data: Any) -> int:
    """The address of bytes, a bytearray or a NumPy array. It keeps `data` alive.

    An offset may be added to it. It is a copy's target only if `data` is writable.
    """
    return HostPointer(memory_of("data", data))


@api("aclnn.util", served=False)
def ptr_to_bytes(ptr: int, size: int) -> bytes:
    """A copy of `size` bytes of host memory."""
    return host_bytes("ptr", ptr, integer("size", size)).tobytes()
