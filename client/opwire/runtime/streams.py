"""Streams and events, used as torch.cuda's are."""

from typing import Self

from opwire.runtime.awaiting import awaited
from opwire.runtime.context import Context, choose_stream, leave_stream
from opwire.runtime.current import current_context
from opwire.runtime.transport import Ticket


class Stream:
    """An ordered queue of work. `with stream:` sends this thread's or task's calls to it.

    Streams run side by side. Where two of them use one tensor, the engine keeps the order in
    which the calls were made, so events are only needed for timing and for waiting.
    """

    def __init__(self, device: Context | None = None, *, number: int | None = None) -> None:
        self.device = device or current_context()
        self.number = self.device.next_number() if number is None else number

    def __repr__(self) -> str:
        return f"<opwire.Stream {self.number} on {self.device!r}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and (self.device, self.number) == (
            other.device,
            other.number,
        )

    def __hash__(self) -> int:
        return hash((self.device, self.number))

    def __enter__(self) -> Self:
        choose_stream(self.device, self.number)
        return self

    def __exit__(self, *_: object) -> None:
        leave_stream()

    async def synchronize_async(self) -> None:
        await awaited(self.device, self.synchronize)

    def synchronize(self) -> None:
        """Wait for the work queued so far, and raise the first error among it."""
        batcher = self.device.batcher
        batcher.wait(batcher.send(self.number, wait="stream"))

    def query(self) -> bool:
        """Whether the work queued so far has finished."""
        event = self.record_event()
        # A reply from an idle stream shows that the server has seen the event.
        Stream(self.device).synchronize()
        return event.query()

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        """Hold this stream's later work until the event has happened."""
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        """Hold this stream's later work until what `stream` has queued so far is done."""
        self.wait_event(stream.record_event())


def current_stream(device: Context | None = None) -> Stream:
    """The stream that this thread's calls go to."""
    device = device or current_context()
    return Stream(device, number=device.stream_number())


class Event:
    """A point in a stream. One that was never recorded counts as having happened."""

    def __init__(self, enable_timing: bool = False) -> None:
        """Every event is timed; `enable_timing` is accepted for code written for torch.cuda."""
        self._recorded: tuple[Stream, Ticket] | None = None

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or current_stream()
        self._recorded = (stream, stream.device.batcher.send(stream.number))

    def wait(self, stream: Stream | None = None) -> None:
        """Hold the stream's later work until this event has happened."""
        if self._recorded is not None:
            source, ticket = self._recorded
            stream = stream or current_stream()
            if stream.device is not source.device:
                raise ValueError("Event.wait: the event and the stream are in different contexts")
            stream.device.batcher.send(stream.number, after=[ticket.number])

    def query(self) -> bool:
        """Whether the event has happened."""
        if self._recorded is None:
            return True
        stream, ticket = self._recorded
        if ticket.reply is None:
            stream.device.batcher.require_usable()
            stream.device.transport.receive(ticket, 0)
        return ticket.reply is not None

    def synchronize(self) -> None:
        """Wait for the event, and raise the first error of the work before it."""
        if self._recorded is not None:
            stream, ticket = self._recorded
            if stream.device.batcher.reply_to(ticket).failed:
                stream.synchronize()

    async def synchronize_async(self) -> None:
        if self._recorded is not None:
            await awaited(self._recorded[0].device, self.synchronize)

    def elapsed_time(self, end: "Event") -> float:
        """Milliseconds from this event to `end`, on the engine's clock. Waits for both."""
        return 1000 * (end._time() - self._time())

    def _time(self) -> float:
        if self._recorded is None:
            raise ValueError("Event.elapsed_time: an event was never recorded; call record() first")
        stream, ticket = self._recorded
        return stream.device.batcher.reply_to(ticket).finished_at
