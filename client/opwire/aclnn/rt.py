"""pyACL's `acl.rt`. Each call returns its result, if it has one, and then an `aclError`."""

from typing import Any

import numpy as np

from opwire.aclnn import constants as acl
from opwire.aclnn.copies import copy
from opwire.aclnn.device import DEVICE
from opwire.aclnn.memory import DEVICE_MEMORY, HOST_MEMORY
from opwire.aclnn.status import StatusError, acl_error, value_and_acl_error
from opwire.array_api.arguments import integer
from opwire.array_api.functions.creation import zeros
from opwire.prims import dtypes
from opwire.prims.layout import MAX_ELEMENTS
from opwire.runtime.current import current_context
from opwire.runtime.streams import Event, Stream

__all__ = [
    "create_event", "create_stream", "destroy_event", "destroy_stream", "event_elapsed_time",
    "free", "free_host", "malloc", "malloc_host", "memcpy", "memcpy_async", "query_event_status",
    "record_event", "reset_device", "set_device", "stream_wait_event", "synchronize_event",
    "synchronize_stream",
]  # fmt: skip


def _require_device_id(device_id: int) -> None:
    if integer("device_id", device_id) != 0:
        raise StatusError(
            acl.ACL_ERROR_RT_INVALID_DEVICEID,
            f"device_id is {device_id}; expected 0, which is the current opwire context",
        )


def _event(handle: int) -> Event:
    DEVICE.require_context()
    return DEVICE.events.find(handle)


def _stream(handle: Any) -> Stream:
    DEVICE.require_context()
    return DEVICE.stream(handle)


def _allocation_size(size: int) -> int:
    if integer("size", size) < 1:
        raise ValueError(f"size is {size}; expected 1 byte or more")
    if size > MAX_ELEMENTS:
        raise MemoryError(f"size is {size}; no allocation is larger than 2**48 bytes")
    return int(size)


@acl_error
def set_device(device_id: int) -> int:
    """Make the current opwire context the process's device. Its id is 0."""
    _require_device_id(device_id)
    DEVICE.context = current_context()
    return acl.ACL_SUCCESS


@acl_error
def reset_device(device_id: int) -> int:
    """Release the device's memory, streams and events. The opwire context stays open."""
    _require_device_id(device_id)
    DEVICE.require_context()
    DEVICE.reset()
    return acl.ACL_SUCCESS


@value_and_acl_error
def create_stream() -> tuple[int, int]:
    """The handle of a new stream."""
    return DEVICE.streams.add(Stream(DEVICE.require_context())), acl.ACL_SUCCESS


@acl_error
def synchronize_stream(stream: int | Stream | None) -> int:
    """Wait for the stream's work, and report the first error among it."""
    _stream(stream).synchronize()
    return acl.ACL_SUCCESS


@acl_error
def destroy_stream(stream: int) -> int:
    """Forget the handle and wait for the stream's work, so that no error of it is lost."""
    DEVICE.require_context()
    DEVICE.streams.remove(stream).synchronize()
    return acl.ACL_SUCCESS


@value_and_acl_error
def create_event() -> tuple[int, int]:
    """The handle of a new event. Until it is recorded, it counts as complete."""
    DEVICE.require_context()
    return DEVICE.events.add(Event()), acl.ACL_SUCCESS


@acl_error
def destroy_event(event: int) -> int:
    """Forget the handle."""
    DEVICE.require_context()
    DEVICE.events.remove(event)
    return acl.ACL_SUCCESS


@acl_error
def record_event(event: int, stream: int | Stream | None) -> int:
    """Make the event complete when the work queued on the stream so far has finished."""
    _event(event).record(_stream(stream))
    return acl.ACL_SUCCESS


@acl_error
def synchronize_event(event: int) -> int:
    """Wait until the event is complete."""
    _event(event).synchronize()
    return acl.ACL_SUCCESS


@acl_error
def stream_wait_event(stream: int | Stream | None, event: int) -> int:
    """Hold the stream's later work, and not the caller, until the event is complete."""
    _stream(stream).wait_event(_event(event))
    return acl.ACL_SUCCESS


@value_and_acl_error
def query_event_status(event: int) -> tuple[int, int]:
    """1 if the event is complete, else 0."""
    return int(_event(event).query()), acl.ACL_SUCCESS


@value_and_acl_error
def event_elapsed_time(start: int, end: int) -> tuple[float, int]:
    """The milliseconds between two complete events."""
    first, last = _event(start), _event(end)
    if not (first.query() and last.query()):
        raise StatusError(
            acl.ACL_ERROR_RT_EVENT_NOT_COMPLETE, "an event is not complete; synchronize it first"
        )
    return first.elapsed_time(last), acl.ACL_SUCCESS


@value_and_acl_error
def malloc(size: int, policy: int = acl.ACL_MEM_MALLOC_HUGE_FIRST) -> tuple[int, int]:
    """The address of `size` bytes of device memory, all zero. The three policies act alike."""
    context = DEVICE.require_context()
    if not 0 <= integer("policy", policy) <= acl.ACL_MEM_MALLOC_NORMAL_ONLY:
        raise ValueError(f"policy is {policy}; expected 0, 1 or 2")
    # On a stream of its own, to learn whether it fits without waiting for other work.
    with Stream(context) as stream:
        contents = zeros(_allocation_size(size), dtypes.uint8, device=context)
    stream.synchronize()
    return DEVICE_MEMORY.add(contents), acl.ACL_SUCCESS


@acl_error
def free(ptr: int) -> int:
    """Free device memory, once the work already queued on it is done."""
    DEVICE.require_context()
    DEVICE_MEMORY.free(ptr)
    return acl.ACL_SUCCESS


@value_and_acl_error
def malloc_host(size: int) -> tuple[int, int]:
    """The address of `size` bytes in this process, all zero."""
    DEVICE.require_context()
    contents = np.zeros(_allocation_size(size), np.uint8)
    return HOST_MEMORY.add(contents, contents.ctypes.data), acl.ACL_SUCCESS


@acl_error
def free_host(ptr: int) -> int:
    """Free what `malloc_host` gave."""
    HOST_MEMORY.free(ptr)
    return acl.ACL_SUCCESS


@acl_error
def memcpy(dst: Any, dest_max: int, src: Any, count: int, kind: int) -> int:
    """Copy `count` bytes and wait. An array or another buffer may stand for a host pointer."""
    copy(dst, dest_max, src, count, kind, None).synchronize()
    return acl.ACL_SUCCESS


@acl_error
def memcpy_async(
    dst: Any, dest_max: int, src: Any, count: int, kind: int, stream: int | Stream | None
) -> int:
    """`memcpy` in a stream's order. Host memory has been read or written when this returns."""
    copy(dst, dest_max, src, count, kind, stream)
    return acl.ACL_SUCCESS
