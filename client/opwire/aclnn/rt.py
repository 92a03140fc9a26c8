"""pyACL's `acl.rt`. Each call returns its result, if it has one, and then an `aclError`."""

import time
from typing import Any

import numpy as np

from opwire.aclnn import constants as acl
from opwire.aclnn.copies import copy, fill
from opwire.aclnn.device import (
    CONTEXTS,
    DEVICES,
    EVENTS,
    STREAMS,
    checked_device,
    require_uncaptured,
)
from opwire.aclnn.memory import DEVICE_MEMORY, HOST_MEMORY
from opwire.aclnn.status import (
    StatusError,
    acl_error,
    two_values_and_acl_error,
    value_and_acl_error,
)
from opwire.array_api.arguments import at_least, integer
from opwire.array_api.functions.creation import zeros
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.layout import MAX_ELEMENTS
from opwire.runtime.context import Context
from opwire.runtime.devices import device_count
from opwire.runtime.streams import Event, Stream

__all__ = [
    "create_context", "create_event", "create_event_with_flag", "create_stream",
    "create_stream_with_config", "destroy_context", "destroy_event",
    "destroy_stream", "device_can_access_peer", "device_enable_peer_access", "event_elapsed_time",
    "free", "free_host", "get_context", "get_device", "get_device_count", "get_mem_info",
    "get_run_mode", "malloc", "malloc_host", "memcpy", "memcpy_async", "memset", "memset_async",
    "query_event_status", "record_event", "reset_device", "set_context", "set_device",
    "stream_wait_event", "synchronize_device", "synchronize_event", "synchronize_stream",
    "synchronize_stream_with_timeout",
]  # fmt: skip

_POLL_SECONDS = 0.0005
_LOWEST_PRIORITY = 7
# Flags that only tune the vendor's hardware, or ask for what every event here can do.
_STREAM_FLAGS = acl.ACL_STREAM_FAST_LAUNCH | acl.ACL_STREAM_FAST_SYNC
_EVENT_FLAGS = acl.ACL_EVENT_SYNC | acl.ACL_EVENT_CAPTURE_STREAM_PROGRESS | acl.ACL_EVENT_TIME_LINE
_POLICY_FLAGS = acl.ACL_MEM_TYPE_LOW_BAND_WIDTH | acl.ACL_MEM_TYPE_HIGH_BAND_WIDTH


def _event(handle: int) -> Event:
    DEVICES.current()
    return EVENTS.find(handle)


def _stream(handle: Any) -> Stream:
    DEVICES.current()
    return require_uncaptured(DEVICES.stream(handle))


def _require_flags(flag: int, known: int) -> None:
    if integer("flag", flag) & ~known:
        raise ValueError(f"flag is {flag:#x}; expected only bits of {known:#x}")


def allocation_size(size: int) -> int:
    if integer("size", size) < 1:
        raise ValueError(f"size is {size}; expected 1 byte or more")
    if size > MAX_ELEMENTS:
        raise MemoryError(f"size is {size}; no allocation is larger than 2**48 bytes")
    return int(size)


def allocated(context: Context, size: int) -> Tensor:
    # On a stream of its own, to learn whether it fits without waiting for other work.
    with Stream(context) as stream:
        contents = zeros(allocation_size(size), dtypes.uint8, device=context)
    stream.synchronize()
    return contents


@value_and_acl_error
def get_device_count() -> tuple[int, int]:
    """The number of devices, which is 1 unless OPWIRE_DEVICES gives another."""
    return device_count(), acl.ACL_SUCCESS


@acl_error
def set_device(device_id: int) -> int:
    """Make this the thread's device. Device 0 is the current opwire context."""
    DEVICES.open(device_id)
    return acl.ACL_SUCCESS


@value_and_acl_error
def get_device() -> tuple[int, int]:
    """The id of the thread's device."""
    return DEVICES.current().number, acl.ACL_SUCCESS


@acl_error
def reset_device(device_id: int) -> int:
    """Undo one `set_device`. The last releases the device's memory, streams and events."""
    DEVICES.close(device_id)
    return acl.ACL_SUCCESS


@acl_error
def synchronize_device() -> int:
    """Wait for the work of all the device's streams, and report the first error among it."""
    DEVICES.current().context.synchronize()
    return acl.ACL_SUCCESS


@value_and_acl_error
def get_run_mode() -> tuple[int, int]:
    """ACL_HOST: the program cannot read device memory without a copy."""
    return acl.ACL_HOST, acl.ACL_SUCCESS


@value_and_acl_error
def device_can_access_peer(device_id: int, peer_device_id: int) -> tuple[int, int]:
    """1, since memory can be copied between any two devices."""
    checked_device(device_id)
    checked_device(peer_device_id)
    return 1, acl.ACL_SUCCESS


@acl_error
def device_enable_peer_access(peer_device_id: int, flags: int) -> int:
    """Check the id. Copies between devices work with or without this call."""
    checked_device(peer_device_id)
    if flags:
        raise ValueError(f"flags is {flags}; expected 0")
    return acl.ACL_SUCCESS


@value_and_acl_error
def create_context(device_id: int) -> tuple[int, int]:
    """`set_device`, with a handle by which any thread can choose the device."""
    device = DEVICES.open(device_id)
    DEVICES.choose(handle := CONTEXTS.add(device, device.context))
    return handle, acl.ACL_SUCCESS


@acl_error
def destroy_context(context: int) -> int:
    """`reset_device`, for a handle from `create_context`."""
    if CONTEXTS.find(context).default_context == context:
        raise ValueError("context is the device's default one; expected one that was created")
    DEVICES.close(CONTEXTS.remove(context).number)
    return acl.ACL_SUCCESS


@acl_error
def set_context(context: int) -> int:
    """Make the context's device this thread's."""
    DEVICES.choose(context)
    return acl.ACL_SUCCESS


@value_and_acl_error
def get_context() -> tuple[int, int]:
    """The handle of the thread's context."""
    return DEVICES.chosen(), acl.ACL_SUCCESS


@value_and_acl_error
def create_stream() -> tuple[int, int]:
    """The handle of a new stream."""
    context = DEVICES.current().context
    return STREAMS.add(Stream(context), context), acl.ACL_SUCCESS


@value_and_acl_error
def create_stream_with_config(priority: int, flag: int) -> tuple[int, int]:
    """`create_stream`. All priorities, and the two ACL_STREAM_FAST flags, act alike."""
    if not 0 <= integer("priority", priority) <= _LOWEST_PRIORITY:
        raise ValueError(f"priority is {priority}; expected 0 to {_LOWEST_PRIORITY}")
    _require_flags(flag, _STREAM_FLAGS)
    return create_stream()


@acl_error
def synchronize_stream(stream: int | Stream | None) -> int:
    """Wait for the stream's work, and report the first error among it."""
    _stream(stream).synchronize()
    return acl.ACL_SUCCESS


@acl_error
def synchronize_stream_with_timeout(stream: int | Stream | None, timeout: int) -> int:
    """`synchronize_stream`, which gives up after `timeout` milliseconds, unless that is -1."""
    queue = _stream(stream)
    if at_least(-1, "timeout", timeout) >= 0:
        deadline, event = time.monotonic() + timeout / 1000, queue.record_event()
        while not event.query():
            if time.monotonic() > deadline:
                message = f"the stream is still busy after {timeout} ms"
                raise StatusError(acl.ACL_ERROR_RT_STREAM_SYNC_TIMEOUT, message)
            time.sleep(_POLL_SECONDS)
    queue.synchronize()
    return acl.ACL_SUCCESS


@acl_error
def destroy_stream(stream: int) -> int:
    """Forget the handle and wait for the stream's work, so that no error of it is lost."""
    _stream(stream)
    STREAMS.remove(stream).synchronize()
    return acl.ACL_SUCCESS


@value_and_acl_error
def create_event() -> tuple[int, int]:
    """The handle of a new event. Until it is recorded, it counts as complete."""
    return EVENTS.add(Event(), DEVICES.current().context), acl.ACL_SUCCESS


@value_and_acl_error
def create_event_with_flag(flag: int) -> tuple[int, int]:
    """`create_event`. With any of the flags, an event can be waited for, queried and timed."""
    _require_flags(flag, _EVENT_FLAGS)
    return create_event()


@acl_error
def destroy_event(event: int) -> int:
    """Forget the handle."""
    DEVICES.current()
    EVENTS.remove(event)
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
    queue, awaited = _stream(stream), _event(event)
    try:
        queue.wait_event(awaited)
    except ValueError:  # it is another device's, and devices know nothing of each other
        awaited.synchronize()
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
    """The address of `size` bytes of device memory, all zero. The policies act alike."""
    DEVICES.current()
    if not 0 <= integer("policy", policy) & ~_POLICY_FLAGS <= acl.ACL_MEM_MALLOC_HUGE1G_ONLY_P2P:
        raise ValueError(f"policy is {policy}; expected 0 to 7, with or without an ACL_MEM_TYPE")
    contents = allocated(DEVICES.current().context, size)
    return DEVICE_MEMORY.add(contents, DEVICE_MEMORY.reserve(contents.size)), acl.ACL_SUCCESS


@acl_error
def free(ptr: int) -> int:
    """Free device memory, once the work already queued on it is done."""
    DEVICES.current()
    DEVICE_MEMORY.free(ptr)
    return acl.ACL_SUCCESS


@value_and_acl_error
def malloc_host(size: int) -> tuple[int, int]:
    """The address of `size` bytes in this process, all zero."""
    DEVICES.current()
    contents = np.zeros(allocation_size(size), np.uint8)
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


@acl_error
def memset(dev_ptr: Any, max_count: int, value: int, count: int) -> int:
    """Set each of `count` bytes, on the device or the host, to `value`, and wait."""
    fill(dev_ptr, max_count, value, count, None).synchronize()
    return acl.ACL_SUCCESS


@acl_error
def memset_async(
    dev_ptr: Any, max_count: int, value: int, count: int, stream: int | Stream | None
) -> int:
    """`memset` in a stream's order."""
    fill(dev_ptr, max_count, value, count, stream)
    return acl.ACL_SUCCESS


@two_values_and_acl_error
def get_mem_info(attr: int) -> tuple[int, int, int]:
    """The free and the total bytes of the device. It has one kind of memory, for any `attr`."""
    if not acl.ACL_DDR_MEM <= integer("attr", attr) <= acl.ACL_HBM_MEM_NORMAL:
        raise ValueError(f"attr is {attr}; expected 0 to 5")
    figures = DEVICES.current().context.memory_stats()
    return figures["free_bytes"], figures["limit_bytes"], acl.ACL_SUCCESS
