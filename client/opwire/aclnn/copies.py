"""Copies and fills, between host and device addresses."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opwire.aclnn import constants as acl
from opwire.aclnn.device import DEVICES, require_uncaptured, submit
from opwire.aclnn.memory import DEVICE_MEMORY, FIRST_DEVICE_ADDRESS, host_bytes
from opwire.aclnn.status import is_null, require_present
from opwire.array_api.arguments import integer
from opwire.array_api.conversion import asarray
from opwire.array_api.dispatch import copy_into
from opwire.array_api.tensor import Tensor
from opwire.array_api.writes import assign
from opwire.prims.layout import MAX_ELEMENTS
from opwire.runtime.streams import Stream


def _is_on_device(pointer: Any) -> bool:
    return isinstance(pointer, int) and pointer >= FIRST_DEVICE_ADDRESS


def _either_side(name: str, pointer: Any, count: int) -> Any:
    return (DEVICE_MEMORY.bytes_at if _is_on_device(pointer) else host_bytes)(name, pointer, count)


# How `dst` and `src` are looked up, for each kind of copy.
_SIDES: dict[int, tuple[Any, Any]] = {
    acl.ACL_MEMCPY_HOST_TO_HOST: (host_bytes, host_bytes),
    acl.ACL_MEMCPY_HOST_TO_DEVICE: (DEVICE_MEMORY.bytes_at, host_bytes),
    acl.ACL_MEMCPY_DEVICE_TO_HOST: (host_bytes, DEVICE_MEMORY.bytes_at),
    acl.ACL_MEMCPY_DEVICE_TO_DEVICE: (DEVICE_MEMORY.bytes_at, DEVICE_MEMORY.bytes_at),
    acl.ACL_MEMCPY_DEFAULT: (_either_side, _either_side),
    acl.ACL_MEMCPY_HOST_TO_BUF_TO_DEVICE: (DEVICE_MEMORY.bytes_at, host_bytes),
    acl.ACL_MEMCPY_INNER_DEVICE_TO_DEVICE: (DEVICE_MEMORY.bytes_at, DEVICE_MEMORY.bytes_at),
    acl.ACL_MEMCPY_INTER_DEVICE_TO_DEVICE: (DEVICE_MEMORY.bytes_at, DEVICE_MEMORY.bytes_at),
}
# Host data moves in pieces, so that neither side needs room for a second whole copy.
_PIECE_BYTES = 32 * 2**20


def pieces(count: int) -> Iterator[slice]:
    return (slice(at, min(at + _PIECE_BYTES, count)) for at in range(0, count, _PIECE_BYTES))


def _require_room(count: int, name: str, room: int) -> None:
    if not 0 < integer("count", count) <= integer(name, room):
        raise ValueError(f"count is {count}; expected 1 to {name}, which is {room}")
    if count > MAX_ELEMENTS:
        raise ValueError(f"count is {count}; no memory is larger than 2**48 bytes")


def _require_writable(name: str, target: Any) -> None:
    if isinstance(target, np.ndarray) and not target.flags.writeable:
        raise ValueError(
            f"{name} is read-only, as bytes are; expected a bytearray, an array or rt.malloc_host"
        )


def copy(dst: Any, dest_max: int, src: Any, count: int, kind: int, stream: Any) -> Stream:
    """Check a copy, then queue it. Returns the stream that it went to."""
    DEVICES.current()
    require_present(dst=dst, src=src)
    _require_room(count, "destMax", dest_max)
    if integer("kind", kind) not in _SIDES:
        raise ValueError(f"kind is {kind}; expected 0 to 7")
    find_target, find_source = _SIDES[kind]
    target, source = find_target("dst", dst, int(count)), find_source("src", src, int(count))
    _require_writable("dst", target)
    contexts = [x.device for x in (target, source) if isinstance(x, Tensor)]
    if len(set(contexts)) == 2:
        return _copy_between_devices(target, source, stream)
    queue = DEVICES.stream(stream, *contexts[:1])
    if len(contexts) == 2:

        def work() -> None:
            # Looked up again, since a capture may be replayed after the memory has gone.
            copy_into([find_target("dst", dst, count)], [find_source("src", src, count)])

        submit(queue, work)
    elif not contexts:
        require_uncaptured(queue)
        target[:] = source[:]
    else:
        with require_uncaptured(queue):
            for piece in pieces(count):
                if isinstance(target, Tensor):
                    copy_into([target[piece]], [asarray(source[piece], device=queue.device)])
                else:
                    target[piece] = source[piece].numpy()
    return queue


def _copy_between_devices(target: Tensor, source: Tensor, stream: Any) -> Stream:
    """Through this process. The stream may be that of either device."""
    arrival = DEVICES.stream(None, target.device)
    queue = arrival if is_null(stream) else require_uncaptured(DEVICES.stream(stream))
    with arrival, queue:
        for piece in pieces(target.size):
            copy_into([target[piece]], [source[piece].to_device(target.device)])
    return queue


def fill(pointer: Any, max_count: int, value: int, count: int, stream: Any) -> Stream:
    """Set each of `count` bytes, on the device or the host, to the low byte of `value`."""
    DEVICES.current()
    require_present(devPtr=pointer)
    _require_room(count, "maxCount", max_count)
    byte = integer("value", value) % 256
    if _is_on_device(pointer):
        queue = DEVICES.stream(stream, DEVICE_MEMORY.bytes_at("devPtr", pointer, count).device)
        submit(queue, lambda: assign(DEVICE_MEMORY.bytes_at("devPtr", pointer, count), byte))
        return queue
    queue = require_uncaptured(DEVICES.stream(stream))
    _require_writable("devPtr", target := host_bytes("devPtr", pointer, count))
    for piece in pieces(count):
        target[piece] = np.full(piece.stop - piece.start, byte, np.uint8)
    return queue
