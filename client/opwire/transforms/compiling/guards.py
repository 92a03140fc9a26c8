"""Tells whether all that a function reads besides its arguments is as it was when it was traced.

`walk.py` finds those values. Each is reached by one step from an earlier one, and a check takes
the steps again from the function. So guards keep no object alive, and a check runs in C.
"""

import pickle
import weakref
from collections.abc import Callable, Sequence
from operator import call
from typing import Any, NamedTuple

# They bound the time that a check takes.
MOST_BYTES = 2**20
MOST_STEPS = 2**15


class Found(NamedTuple):
    """A value, and its place among those that a check fetches."""

    value: Any
    place: int
    # What the user calls it.
    name: str


class Guards:
    def __init__(self, roots: int) -> None:
        self._roots = roots
        self._getters: list[Callable[[Any], Any]] = []
        self._parents: list[int] = []
        self._compared: list[int] = []
        self._expected: list[Any] = []
        self._bytes = 0
        # An id is that of the same object for as long as this is empty.
        self.lost: list[object] = []
        self._watched: list[object] = []
        self._generators: list[tuple[Callable[[], object], bytes]] = []
        # Whether the function may read what no check would see, such as an iterator's next item.
        self.is_blind = False
        # Whether it may ask for `type(n)`, which gives a number's stand-in away.
        self.tests_types = False

    def hold(self, roots: Sequence[Any]) -> bool:
        values = list(roots)
        fetch = values.__getitem__
        try:
            # Each value is appended before the next is fetched.
            values += map(call, self._getters, map(fetch, self._parents))
            return list(map(fetch, self._compared)) == self._expected and not self.lost
        except Exception:  # a name has gone, or now has a value of another kind
            return False

    def survived_tracing(self, roots: Sequence[Any]) -> bool:
        """False if the function changes what it reads, so that each call would go its own way."""
        drew = any(pickle.dumps(state()) != before for state, before in self._generators)
        return self.hold(roots) and not drew and not self.is_blind

    def step(self, parent: Found, getter: Callable[[Any], Any], name: str = "") -> Found:
        found = Found(getter(parent.value), self._roots + len(self._getters), name or parent.name)
        if len(self._getters) == MOST_STEPS:
            raise _too_much(found.name, f"{MOST_STEPS} values")
        self._getters.append(getter)
        self._parents.append(parent.place)
        return found

    def expect(self, parent: Found, getter: Callable[[Any], Any], nbytes: int = 0) -> None:
        """Compare what `getter` gives with `==`, at the cost of reading `nbytes`."""
        self._bytes += nbytes
        if self._bytes > MOST_BYTES:
            raise _too_much(parent.name, f"{MOST_BYTES >> 20} MiB")
        found = self.step(parent, getter)
        self._compared.append(found.place)
        self._expected.append(found.value)

    def watch(self, value: object) -> None:
        """Needed for each object whose id is expected."""
        kind = type(value)
        if kind.__weakrefoffset__:
            self._watched.append(weakref.ref(value, self.lost.append))
        elif not kind.__dictoffset__:  # one that has attributes is told apart by those
            self._watched.append(value)

    def watch_draws(self, state: Callable[[], object]) -> None:
        self._generators.append((state, pickle.dumps(state())))


def _too_much(name: str, limit: str) -> TypeError:
    return TypeError(
        f"opwire.compile: with `{name}`, the function reads over {limit} of arrays and other "
        "Python data, too much to check for changes at each call; pass it as an argument, or "
        "make it a tensor with opwire.asarray outside the function"
    )
