"""Shows a program where it waits for the server."""

import warnings
from typing import NamedTuple

from opwire.runtime.sites import calling_site, place_of

MODES = ("default", "warn", "error")


class Wait(NamedTuple):
    """One wait for the server, and the line of the program that made it."""

    place: str
    seconds: float


class Traffic:
    """What passed between a client and its engine during a profile."""

    def __init__(self) -> None:
        self.bytes_sent = self.bytes_received = 0
        # Each one's site and seconds.
        self.waits: list[tuple[int, float]] = []

    def note_wait(self, seconds: float) -> None:
        self.waits.append((calling_site(1), seconds))


class SyncDebug:
    # A position in `MODES`.
    mode = 0


def report_wait() -> None:
    message = f"called a synchronizing NPU operation at {place_of(calling_site(1))}"
    if MODES[SyncDebug.mode] == "error":
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=1)
