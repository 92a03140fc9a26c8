"""Copies between host and device addresses."""

from typing import Any

from opwire.aclnn import constants as acl
from opwire.aclnn.device import DEVICE
from opwire.aclnn.memory import DEVICE_MEMORY, host_bytes
from opwire.aclnn.status import require_present
from opwire.array_api.arguments import integer
from opwire.array_api.conversion import asarray
from opwire.array_api.dispatch import copy_into
from opwire.array_api.tensor import Tensor
from opwire.runtime.streams import Stream

# How `dst` and `src` are looked up, for each kind of copy.
_SIDES: dict[int, tuple[Any, Any]] = {
    acl.ACL_MEMCPY_HOST_TO_HOST: (host_bytes, host_bytes),
    acl.ACL_MEMCPY_HOST_TO_DEVICE: (DEVICE_MEMORY.bytes_at, host_bytes),
    acl.ACL_MEMCPY_DEVICE_TO_HOST: (host_bytes, DEVICE_MEMORY.bytes_at),
    acl.ACL_MEMCPY_DEVICE_TO_DEVICE: (DEVICE_MEMORY.bytes_at, DEVICE_MEMORY.bytes_at),
}
# Host data moves in pieces, so that neither side needs room for a second whole copy.
_PIECE_BYTES = 32 * 2**20


def copy(dst: Any, dest_max: int, src: Any, count: int, kind: int, stream: Any) -> Stream:
    """Check a copy, then queue it. Returns the stream that it went to."""
    DEVICE.require_context()
    require_present(dst=dst, src=src)
    if not 0 < integer("count", count) <= integer("dest_max", dest_max):
        raise ValueError(f"count is {count}; expected 1 to dest_max, which is {dest_max}")
    if integer("kind", kind) not in _SIDES:
        raise ValueError(f"kind is {kind}; expected 0 to 3")
    find_target, find_source = _SIDES[kind]
    target, source = find_target("dst", dst, int(count)), find_source("src", src, int(count))
    if not isinstance(target, Tensor) and not target.flags.writeable:
        raise ValueError(
            "dst is read-only, as bytes are; expected a bytearray, an array or rt.malloc_host"
        )
    context = next((x.device for x in (target, source) if isinstance(x, Tensor)), None)
    with DEVICE.stream(stream, context) as queue:
        if kind == acl.ACL_MEMCPY_HOST_TO_HOST:
            target[...] = source
        elif kind == acl.ACL_MEMCPY_DEVICE_TO_DEVICE:
            copy_into([target], [source])
        else:
            for start in range(0, count, _PIECE_BYTES):
                piece = slice(start, start + _PIECE_BYTES)
                if isinstance(target, Tensor):
                    copy_into([target[piece]], [asarray(source[piece], device=context)])
                else:
                    target[piece] = source[piece].numpy()
    return queue
