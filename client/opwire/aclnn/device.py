"""The numbered devices, and the streams and events that handles stand for."""

import threading
from collections.abc import Callable
from itertools import count
from typing import Any, Generic, TypeVar

from opwire.aclnn import constants as acl
from opwire.aclnn.memory import DEVICE_MEMORY
from opwire.aclnn.status import StatusError, is_null, require_present
from opwire.array_api.arguments import integer
from opwire.runtime.context import Context
from opwire.runtime.current import device_context
from opwire.runtime.devices import device_count
from opwire.runtime.streams import Event, Stream, current_stream

Item = TypeVar("Item")

# One sequence for all kinds, so that an event is never taken for a stream.
_handles = count(1)


class Handles(Generic[Item]):
    """Objects that belong to a device's context, by the numbers that the program holds."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._items: dict[int, tuple[Item, Context]] = {}
        # Each is called when a handle is removed.
        self.watchers: list[Callable[[], None]] = []
        _ALL_HANDLES.append(self)

    def add(self, item: Item, owner: Context) -> int:
        self._items[handle := next(_handles)] = item, owner
        return handle

    def find(self, handle: Any) -> Item:
        if (found := self._items.get(handle)) is None:
            require_present(**{self._kind: handle})
            raise StatusError(
                acl.ACL_ERROR_RT_PARAM_INVALID,
                f"{self._kind} {handle!r} is not known; "
                "expected one that was created, and has not been destroyed",
            )
        return found[0]

    def remove(self, handle: Any) -> Item:
        item = self.find(handle)
        self._items.pop(handle, None)
        for watcher in self.watchers:
            watcher()
        return item

    def clear(self, is_chosen: Callable[[Context], bool]) -> None:
        for handle, (_, owner) in list(self._items.items()):
            if is_chosen(owner):
                del self._items[handle]


_ALL_HANDLES: list[Handles[Any]] = []
STREAMS: Handles[Stream] = Handles("stream")
EVENTS: Handles[Event] = Handles("event")
# The vendor's contexts. Each only names a device.
CONTEXTS: Handles["Device"] = Handles("context")
# The work that each stream which is being captured has been given.
CAPTURES: dict[Stream, list[Callable[[], None]]] = {}


class Device:
    def __init__(self, number: int, context: Context) -> None:
        self.number = number
        self.context = context
        self.default_context = CONTEXTS.add(self, context)
        # How many calls of `set_device` no `reset_device` has answered yet.
        self.users = 0


class _Thread(threading.local):
    # The handle of the vendor's context that this thread chose last.
    chosen: int | None = None


class Devices:
    def __init__(self) -> None:
        # In C the null stream is one for all threads. In Python it is the thread's current one.
        self.shares_null_stream = False
        self._null_streams: dict[Context, Stream] = {}
        self._open: dict[int, Device] = {}
        self._thread = _Thread()
        self._lock = threading.RLock()

    def open(self, number: int) -> Device:
        """Count one more user of the device, and make it this thread's."""
        with self._lock:
            context = device_context(checked_device(number))
            device = self._open.get(number)
            if device is None or device.context is not context:
                device = self._open[number] = Device(number, context)
            device.users += 1
            self._thread.chosen = device.default_context
            return device

    def close(self, number: int) -> None:
        """Count one user fewer. After the last, release all that the device has."""
        with self._lock:
            if (device := self._open.get(checked_device(number))) is None:
                raise _no_device()
            device.users -= 1
            if not device.users:
                del self._open[number]
                self._release(lambda context: context is device.context)

    def clear(self) -> None:
        with self._lock:
            self._open.clear()
            self._release(lambda _: True)

    def choose(self, handle: int) -> None:
        CONTEXTS.find(handle)
        self._thread.chosen = handle

    def chosen(self) -> int:
        """The context that this thread chose, or else that of the lowest device that is set."""
        try:
            CONTEXTS.find(self._thread.chosen)
        except ValueError:
            with self._lock:
                if not self._open:
                    raise _no_device() from None
                return self._open[min(self._open)].default_context
        assert self._thread.chosen is not None
        return self._thread.chosen

    def current(self) -> Device:
        return CONTEXTS.find(self.chosen())

    def stream(self, handle: Any, context: Context | None = None) -> Stream:
        """The stream behind a handle, which has to be in `context`."""
        if is_null(handle):
            context = context or self.current().context
            if not self.shares_null_stream:
                return current_stream(context)
            known = self._null_streams
            return known.get(context) or known.setdefault(context, Stream(context))
        stream = handle if isinstance(handle, Stream) else STREAMS.find(handle)
        if context is not None and context is not stream.device:
            raise ValueError("the stream and the memory are on different devices; expected one")
        return stream

    def _release(self, is_chosen: Callable[[Context], bool]) -> None:
        for handles in _ALL_HANDLES:
            handles.clear(is_chosen)
        for stream in [x for x in CAPTURES if is_chosen(x.device)]:
            del CAPTURES[stream]
        DEVICE_MEMORY.clear(lambda contents: is_chosen(contents.device))


def checked_device(number: int) -> int:
    if not 0 <= integer("deviceId", number) < device_count():
        raise StatusError(
            acl.ACL_ERROR_RT_INVALID_DEVICEID,
            f"deviceId is {number}; expected one below {device_count()}, which OPWIRE_DEVICES sets",
        )
    return number


def _no_device() -> StatusError:
    return StatusError(
        acl.ACL_ERROR_RT_CONTEXT_NULL, "no device is set; call aclrtSetDevice or rt.set_device"
    )


def submit(stream: Stream, work: Callable[[], None]) -> None:
    """Have `work` queue its calls on the stream: now, or in each replay if that is captured."""
    if CAPTURES and stream in CAPTURES:
        CAPTURES[stream].append(work)
    else:
        with stream:
            work()


def require_uncaptured(stream: Stream) -> Stream:
    if CAPTURES and stream in CAPTURES:
        raise ValueError("the stream is being captured; expected only operators and device copies")
    return stream


DEVICES = Devices()
