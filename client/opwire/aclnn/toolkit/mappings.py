"""Virtual memory: ranges of addresses that are reserved first, and given memory piece by piece."""

from dataclasses import dataclass

from opwire.aclnn import constants as acl
from opwire.aclnn.device import DEVICES, Handles, checked_device
from opwire.aclnn.memory import DEVICE_MEMORY
from opwire.aclnn.rt import allocated, allocation_size
from opwire.aclnn.status import StatusError, acl_error, value_and_acl_error
from opwire.array_api.tensor import Tensor
from opwire.runtime.current import device_context

_GRANULARITY = 2 * 2**20


@dataclass
class _Physical:
    # None while it is mapped, since the mapping then has the contents.
    contents: Tensor | None


_PHYSICAL: Handles[_Physical] = Handles("handle")
# The sizes of the reserved ranges, and the memory of the mappings, by their first addresses.
_reserved: dict[int, int] = {}
_mapped: dict[int, _Physical] = {}


def _whole_granules(size: int) -> int:
    return size + -size % _GRANULARITY


def _invalid(message: str) -> StatusError:
    return StatusError(acl.ACL_ERROR_RT_PARAM_INVALID, message)


@value_and_acl_error
def granularity(device: int, option: int) -> tuple[int, int]:
    checked_device(device)
    if option not in (0, 1):
        raise ValueError(f"option is {option}; expected 0 or 1")
    return _GRANULARITY, acl.ACL_SUCCESS


@value_and_acl_error
def malloc_physical(size: int, device: int, flags: int) -> tuple[int, int]:
    DEVICES.current()
    if flags:
        raise ValueError(f"flags is {flags}; expected 0")
    context = device_context(checked_device(device))
    contents = allocated(context, _whole_granules(allocation_size(size)))
    return _PHYSICAL.add(_Physical(contents), context), acl.ACL_SUCCESS


@acl_error
def free_physical(handle: int) -> int:
    _PHYSICAL.remove(handle)
    return acl.ACL_SUCCESS


@value_and_acl_error
def reserve(size: int, alignment: int, expected: int, flags: int) -> tuple[int, int]:
    """`flags` chooses the size of the pages, which makes no difference here."""
    if alignment or expected:
        raise ValueError("alignment or expectPtr is given; expected 0 and null")
    size = _whole_granules(allocation_size(size))
    _reserved[start := DEVICE_MEMORY.reserve(size, _GRANULARITY)] = size
    return start, acl.ACL_SUCCESS


@acl_error
def release(start: int) -> int:
    if start not in _reserved:
        raise _invalid(f"virPtr is {start:#x}; expected the start of a reserved range")
    if DEVICE_MEMORY.overlaps(start, _reserved[start]):
        raise _invalid("the range has memory mapped into it; call aclrtUnmapMem first")
    del _reserved[start]
    return acl.ACL_SUCCESS


@acl_error
def map_memory(start: int, size: int, offset: int, handle: int, flags: int) -> int:
    physical = _PHYSICAL.find(handle)
    if offset or flags:
        raise ValueError(f"offset is {offset} and flags is {flags}; expected 0 for both")
    if (contents := physical.contents) is None:
        raise _invalid("handle is mapped already; expected one mapping at a time")
    if size != contents.size:
        raise _invalid(f"size is {size}; expected that of the handle's memory, {contents.size}")
    fits = any(at <= start <= at + room - size for at, room in list(_reserved.items()))
    if start % _GRANULARITY or not fits or DEVICE_MEMORY.overlaps(start, size):
        raise _invalid(f"virPtr is {start:#x}; expected unmapped granules of a reserved range")
    DEVICE_MEMORY.add(contents, start, is_mapped=True)
    physical.contents, _mapped[start] = None, physical
    return acl.ACL_SUCCESS


@acl_error
def unmap(start: int) -> int:
    contents = DEVICE_MEMORY.free(start, is_mapped=True)
    _mapped.pop(start).contents = contents
    return acl.ACL_SUCCESS
