"""How the engine follows a device that carries work out after it has been launched."""

from contextlib import AbstractContextManager
from typing import Protocol


class Postponed(Exception):  # noqa: N818
    """A step would keep this thread waiting past its deadline. It has changed nothing."""


class Event(Protocol):
    """A point in a stream."""

    @property
    def reached(self) -> bool: ...

    @property
    def time(self) -> float:
        """When the device reached it, on the clock of `perf_counter`."""

    def wait(self) -> None: ...


class DeviceStream(Protocol):
    """One of the device's own queues. It serves one client stream, one thread at a time."""

    # Whether float32 products may round their operands to TensorFloat-32.
    tf32: bool
    # Set by a step that ran on the host's CPU.
    used_host: bool
    # While such a step is in its kernel. The stream is idle. If the step is cancelled meanwhile,
    # its thread does not come back to the stream.
    is_unattended: bool

    def running(self, deadline: float | None) -> AbstractContextManager[object]:
        """Send this thread's steps here. One that would wait past `deadline` is `Postponed`."""

    def require_time(self) -> None:
        """Called before work that may keep the thread for long. Raises `Postponed`."""

    def drain(self) -> None:
        """Wait for everything that has been launched."""

    def record_event(self) -> Event: ...

    def release(self) -> None:
        """Give it back, once its last event has been reached."""
