"""The recordings of one piece of code, by signature."""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

from opwire.torch.compiling.forward import Code, Forward
from opwire.torch.compiling.operands import Operands

_MOST_PROGRAMS = 64
# Past this many, a signature is recorded only once it has come twice. A cache that grows with each
# token gives a new one at every call, and recording costs more than running.
_RECORDED_AT_ONCE = 8
_MOST_REMEMBERED = 4096


class _Entry(NamedTuple):
    # None if the code could not be recorded.
    forward: Forward | None
    watchers: list[Any]


class Programs:
    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self._seen: set[int] = set()

    def find(self, code: Code, operands: Operands) -> Forward | None:
        """A program for this call, or None if the code has to run. Raises if recording fails."""
        key = operands.key
        entry = self._entries.get(key)
        if entry is None or (entry.forward and entry.forward.is_stale):
            if not self._has_room(key):
                return None
            watchers = self._watchers(operands)
            self._entries[key] = _Entry(None, watchers)
            self._entries[key] = entry = _Entry(Forward(code, operands), watchers)
        return entry.forward if entry.forward and entry.forward.accepts(operands) else None

    def _has_room(self, key: Hashable) -> bool:
        for old, (forward, _) in list(self._entries.items()):
            if forward and forward.is_stale:
                self._entries.pop(old, None)
        if len(self._entries) < _RECORDED_AT_ONCE:
            return True
        if len(self._seen) > _MOST_REMEMBERED:
            self._seen.clear()
        is_repeat = hash(key) in self._seen
        self._seen.add(hash(key))
        return is_repeat and len(self._entries) < _MOST_PROGRAMS

    def _watchers(self, operands: Operands) -> list[Any]:
        """A program holds its weights' memory, so it goes as soon as one of them does."""
        owner, key = weakref.ref(self), operands.key

        def drop(_: object) -> None:
            if programs := owner():
                programs._entries.pop(key, None)

        return [weakref.ref(x.untyped_storage(), drop) for x in operands.weights]
