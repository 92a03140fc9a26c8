"""Seeds, and the keys that they give to each draw."""

import os
import secrets
import struct
import threading
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from opwire.array_api import recording
from opwire.array_api.arguments import integer
from opwire.array_api.catalog import api
from opwire.array_api.conversion import constant
from opwire.array_api.tensor import Tensor
from opwire.array_api.tracing import marked_key
from opwire.prims import dtypes
from opwire.prims.layout import dense
from opwire.runtime.context import Context

_KEY = dense(dtypes.uint64, (2,))

_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child must not inherit a lock that another thread holds
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class State(NamedTuple):
    seed: int
    # How many draws have been made since seeding.
    counter: int


def _word(name: str, value: int) -> int:
    if not 0 <= (value := integer(name, value)) < 2**64:
        raise ValueError(f"{name} is {value}; expected 0 to 2**64 - 1")
    return value


class KeySource:
    """A seed and a count of draws. Threads may share one."""

    def __init__(self, seed: int | None = None) -> None:
        self.seed(seed)

    def seed(self, seed: int | None = None) -> None:
        """Start again from `seed`, or from the system's entropy, which no other process shares."""
        state = State(secrets.randbits(64) if seed is None else _word("seed", seed), 0)
        with _lock:
            self._state = state
            self._private_to = os.getpid() if seed is None else None
        if recording.thread.recorder is not None:
            recording.thread.recorder.repeat(partial(self.seed, seed))

    def get_state(self) -> State:
        if recording.thread.recorder is not None:
            raise recording.UnreadableError(
                "a generator's state is not known while opwire.compile traces a function; "
                "read it outside"
            )
        return self._advance(0)

    def set_state(self, state: tuple[int, int]) -> None:
        seed, counter = state
        checked = State(_word("seed", seed), _word("counter", counter))
        with _lock:
            self._state, self._private_to = checked, None
        if recording.thread.recorder is not None:
            recording.thread.recorder.repeat(partial(self.set_state, checked))

    def next_key(self, context: Context) -> Tensor:
        if recording.thread.recorder is not None:
            return recording.thread.recorder.fed(_KEY, context, self._next_bytes)
        return constant(np.array(self._advance(1), np.uint64), context)

    def _next_bytes(self, _: object) -> bytes:
        return struct.pack("<2Q", *self._advance(1))

    def _advance(self, draws: int) -> State:
        with _lock:
            if self._private_to not in (None, os.getpid()):
                self._state, self._private_to = State(secrets.randbits(64), 0), os.getpid()
            state = self._state
            self._state = State(state.seed, (state.counter + draws) % 2**64)
        return state


# None is the process's own source. An integer makes a source for one call.
Seed: TypeAlias = int | KeySource | None

_default = KeySource()


def next_key(seed: Seed, context: Context) -> Tensor:
    """The key operand for one draw."""
    if seed is None:
        seed = _default
    if isinstance(seed, KeySource):  # it advances, so each turn of a loop would draw anew
        return marked_key(seed.next_key(context))
    return constant(np.array([_word("seed", seed), 0], np.uint64), context)


@api("random", served=False)
def seed(seed: int | None = None) -> None:
    """Seed the draws of this process that are given no seed of their own."""
    _default.seed(seed)


@api("random", served=False)
def get_state() -> State:
    """The seed, and the number of draws since it was set."""
    return _default.get_state()


@api("random", served=False)
def set_state(state: tuple[int, int]) -> None:
    """Go on from where `get_state` was called."""
    _default.set_state(state)
