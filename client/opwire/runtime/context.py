"""A context: the tensors and streams that one client holds on one engine."""

import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from itertools import count
from types import TracebackType
from typing import Any, NamedTuple, Self

import msgspec

from opwire.runtime.batcher import Batcher
from opwire.runtime.heartbeat import start_heartbeat
from opwire.runtime.transport import Transport
from opwire.wire.messages import MAX_TENSORS

CLOSED = "the context is closed, and its tensors are gone; call opwire.connect for a new one"


class _ThreadState(threading.local):
    """Each thread starts on a stream of its own, so threads neither wait nor fail together."""

    def __init__(self, numbers: Iterator[int]) -> None:
        self.stream = next(numbers)


class _Choice(NamedTuple):
    context: "Context"
    stream: int
    outer: "_Choice | None"


# The `with stream:` blocks that the running thread or task is in, the innermost first.
_chosen: ContextVar[_Choice | None] = ContextVar("opwire streams", default=None)

# Handles from here on come in blocks, each enough for a lookup.
_FIRST_BLOCK = 2**52


def choose_stream(context: "Context", stream: int) -> None:
    _chosen.set(_Choice(context, stream, _chosen.get()))


def leave_stream() -> None:
    if choice := _chosen.get():
        _chosen.set(choice.outer)


class Context:
    """A connection to an engine, as `opwire.connect` returns it. It is also a tensor's `device`.

    It closes at the end of a `with` block, when nothing refers to it, or when the program exits.
    """

    def __init__(
        self, transport: Transport, numbers: Iterator[int] | None = None, *, tended: bool = True
    ) -> None:
        numbers = numbers or count(1)
        self.transport = transport
        self.batcher = Batcher(transport)
        self.freed = self.batcher.freed
        self.free = self.freed.append
        self.primitives = transport.info.primitives
        # Numbers for handles and streams. None is used twice, so no call waits for one.
        self.next_number = numbers.__next__
        self.next_handle_block = count(_FIRST_BLOCK, MAX_TENSORS).__next__
        self._thread = _ThreadState(numbers)
        # The context that was current before this one, and is again when this one closes.
        self.previous: Context | None = None
        self.entered = False
        # Its number as a device. Device 0 holds the others, and knows how to open them.
        self.index = 0
        self.other_devices: dict[int, Context] = {}
        self.open_device: Callable[[int], Transport] | None = None
        # The handle that `watch_overflow` was given.
        self.overflow_flag: int | None = None
        # Calls that a front end has worked out once, and can queue again as they are.
        self.remembered: dict[Any, Any] = {}
        if tended:
            start_heartbeat(self.batcher)

    def __del__(self) -> None:
        # Only a flag, since a finalizer can run at any point. The heartbeat thread closes it.
        self.batcher.closed = self.batcher.closed or CLOSED

    def __repr__(self) -> str:
        state = " (closed)" if self.closed else ""
        device = f"{self.transport.info.device} device" + (f" {self.index}" if self.index else "")
        return f"<opwire {device} at {self.transport.address}{state}>"

    def __enter__(self) -> Self:
        self.entered = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: object, __: TracebackType | None
    ) -> None:
        self.close()

    def __deepcopy__(self, _: object) -> Self:
        return self

    @property
    def closed(self) -> bool:
        return self.batcher.closed is not None

    def stream_number(self) -> int:
        """The stream that the caller's work goes to."""
        choice = _chosen.get()
        while choice is not None:
            if choice.context is self:
                return choice.stream
            choice = choice.outer
        return self._thread.stream

    def watch_overflow(self, handle: int) -> None:
        """Have the engine set this buffer's first float32 when finite inputs give inf or NaN."""
        self.overflow_flag = handle
        self.batcher.set_options(overflow_flag=handle)

    def allow_tf32(self, allowed: bool = True) -> None:
        """Let a GPU round the operands of float32 products and convolutions to 11 bits."""
        self.batcher.set_options(tf32=bool(allowed))

    def close(self) -> None:
        """Free every tensor of this context and of its other devices, and drop queued work."""
        for other in list(self.other_devices.values()):
            other.close()
        if not self.closed:
            self.batcher.close(CLOSED)
            self.transport.close()

    def synchronize(self) -> None:
        """Wait for all queued work on every stream, and raise the first error among it."""
        self.batcher.wait(self.batcher.send(self.stream_number(), wait="context"))

    def memory_stats(self) -> dict[str, int]:
        """Memory figures, once this thread's queued work has run."""
        self.batcher.reply_to(self.batcher.send(self.stream_number()))
        return msgspec.structs.asdict(self.transport.memory_stats())

    def reset_peak_memory(self) -> None:
        """Start `peak_bytes` again from what is held once this thread's queued work has run."""
        self.batcher.reply_to(self.batcher.send(self.stream_number()))
        self.transport.reset_peak()

    def status(self) -> dict[str, Any]:
        """What the engine is, and how busy."""
        self.batcher.require_usable()
        return msgspec.structs.asdict(self.transport.status())
