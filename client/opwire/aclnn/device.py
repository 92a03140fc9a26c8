"""The process's device, and the streams and events that its handles stand for."""

from itertools import count
from typing import Any, Generic, TypeVar

from opwire.aclnn.constants import ACL_ERROR_RT_CONTEXT_NULL, ACL_ERROR_RT_PARAM_INVALID
from opwire.aclnn.memory import DEVICE_MEMORY
from opwire.aclnn.status import StatusError, is_null, require_present
from opwire.runtime.context import Context
from opwire.runtime.streams import Event, Stream, current_stream

Item = TypeVar("Item")

# One sequence for both kinds, so that an event is never taken for a stream.
_handles = count(1)


class Handles(Generic[Item]):
    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._items: dict[int, Item] = {}

    def add(self, item: Item) -> int:
        self._items[handle := next(_handles)] = item
        return handle

    def find(self, handle: Any) -> Item:
        require_present(**{self._kind: handle})
        if (item := self._items.get(handle)) is None:
            raise StatusError(
                ACL_ERROR_RT_PARAM_INVALID,
                f"{self._kind} {handle!r} is not known; "
                f"expected one from rt.create_{self._kind}, not yet destroyed",
            )
        return item

    def remove(self, handle: Any) -> Item:
        return self._items.pop(handle, self.find(handle))

    def clear(self) -> None:
        self._items.clear()


class Device:
    def __init__(self) -> None:
        self.context: Context | None = None
        self.streams: Handles[Stream] = Handles("stream")
        self.events: Handles[Event] = Handles("event")

    def require_context(self) -> Context:
        if self.context is None:
            raise StatusError(ACL_ERROR_RT_CONTEXT_NULL, "no device is set; call rt.set_device(0)")
        return self.context

    def stream(self, handle: Any, context: Context | None = None) -> Stream:
        """The stream behind a handle, which has to be in `context`. Null is the current one."""
        if is_null(handle):
            return current_stream(context or self.require_context())
        stream = handle if isinstance(handle, Stream) else self.streams.find(handle)
        if context not in (None, stream.device):
            raise ValueError(f"stream is on {stream.device!r}; expected one on {context!r}")
        return stream

    def reset(self) -> None:
        self.context = None
        self.streams.clear()
        self.events.clear()
        DEVICE_MEMORY.clear()


DEVICE = Device()
