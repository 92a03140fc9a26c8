"""opwire's streams and events, with the names and arguments of `torch.npu`."""

import contextlib
import contextvars
from typing import Any, Self

import torch

from opwire.runtime import streams
from opwire.runtime.context import choose_stream, leave_stream
from opwire.torch.device import NAME
from opwire.torch.npu.devices import DEVICE, DeviceLike, context_of, current_device, set_device
from opwire.torch.tensors import is_capturing

__all__ = [
    "Event",
    "Stream",
    "StreamContext",
    "current_stream",
    "default_stream",
    "is_current_stream_capturing",
    "set_stream",
    "stream",
]

# A stream's `with` block makes its device current too. These are the ones to go back to.
_outer_devices = contextvars.ContextVar[tuple[int, ...]]("outer devices", default=())


class Stream:
    """An ordered queue of work. All streams have the same priority."""

    device_type = torch._C._autograd.DeviceType.PrivateUse1.value
    priority = 0

    def __init__(self, device: DeviceLike = None, priority: int = 0) -> None:
        self._stream = streams.Stream(context_of(device))

    @classmethod
    def _of(cls, stream: streams.Stream) -> Self:
        made = cls.__new__(cls)
        made._stream = stream
        return made

    @property
    def stream_id(self) -> int:
        return self._stream.number

    npu_stream = stream_id

    @property
    def device_index(self) -> int:
        return self._stream.device.index

    @property
    def device(self) -> torch.device:
        return torch.device(NAME, self.device_index)

    def __repr__(self) -> str:
        return f"<torch.npu.Stream {self.stream_id} on {self._stream.device!r}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and self._stream == other._stream

    def __hash__(self) -> int:
        return hash(self._stream)

    def __enter__(self) -> Self:
        _outer_devices.set((*_outer_devices.get(), current_device()))
        set_device(self.device_index)
        self._stream.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.__exit__()
        *others, outer = _outer_devices.get()
        _outer_devices.set(tuple(others))
        set_device(outer)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def query(self) -> bool:
        return self._stream.query()

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def is_capturing(self) -> bool:
        return is_capturing()


class Event:
    """A point in a stream. Every event is timed."""

    device = DEVICE

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        if interprocess:
            raise ValueError("Event: interprocess is True; an event belongs to one process")
        self._event = streams.Event()

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or current_stream()
        self._event.record(stream._stream)
        vars(self)["device"] = stream.device

    def wait(self, stream: Stream | None = None) -> None:
        stream = stream or current_stream()
        if stream.device == self.device:
            self._event.wait(stream._stream)
        else:  # no server waits for another
            self._event.synchronize()

    def query(self) -> bool:
        return self._event.query()

    def synchronize(self) -> None:
        self._event.synchronize()

    def elapsed_time(self, end_event: "Event") -> float:
        """Milliseconds until `end_event`, on the engine's clock."""
        return self._event.elapsed_time(end_event._event)


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[Any]:
    """A `with` block whose work goes to `stream`. None changes nothing."""
    return stream or contextlib.nullcontext()


StreamContext = stream


def set_stream(stream: Stream | None) -> None:
    """Make `stream` current, until the enclosing stream's `with` block ends if there is one."""
    if stream is not None:
        leave_stream()
        choose_stream(stream._stream.device, stream.stream_id)


def current_stream(device: DeviceLike = None) -> Stream:
    return Stream._of(streams.current_stream(context_of(device)))


def default_stream(device: DeviceLike = None) -> Stream:
    """The calling thread's own stream."""
    return contextvars.Context().run(current_stream, device)


def is_current_stream_capturing() -> bool:
    return is_capturing()
