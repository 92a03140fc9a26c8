"""A wake-up call that Ctrl-C cannot break."""

from contextlib import suppress
from queue import Empty, SimpleQueue


class Bell:
    """For one listener. Ctrl-C inside `threading.Event.set` can leave that event's lock held."""

    def __init__(self) -> None:
        self._rings: SimpleQueue[None] = SimpleQueue()

    def set(self) -> None:
        self._rings.put(None)

    def wait(self, timeout: float) -> None:
        with suppress(Empty):
            self._rings.get(timeout=timeout)

    def clear(self) -> None:
        while not self._rings.empty():
            self._rings.get()
