"""Gives each intermediate result of a program its offset in one block."""

from itertools import islice

# Holes that are older than this many others have left the cache, and a search must end.
_MOST_TRIED = 256


class Arena:
    """Reuses the space that was given back last, since that is the likeliest to be in cache."""

    def __init__(self, alignment: int) -> None:
        self.nbytes = 0
        self._alignment = alignment
        self._sizes: dict[int, int] = {}
        # Each hole's end by its start, oldest first, and its start by its end.
        self._ends: dict[int, int] = {}
        self._starts: dict[int, int] = {}

    def take(self, nbytes: int) -> int:
        size = (max(nbytes, 1) + self._alignment - 1) & -self._alignment
        holes = islice(reversed(self._ends.items()), _MOST_TRIED)
        at_the_top = self._starts.get(self.nbytes, self.nbytes)
        start = next((start for start, end in holes if end - start >= size), at_the_top)
        if start in self._ends and (end := self._close(start)) > start + size:
            self._open(start + size, end)
        self.nbytes = max(self.nbytes, start + size)
        self._sizes[start] = size
        return start

    def give_back(self, start: int) -> None:
        end = start + self._sizes.pop(start)
        if end in self._ends:
            end = self._close(end)
        if start in self._starts:
            start = self._starts[start]
            self._close(start)
        self._open(start, end)

    def _open(self, start: int, end: int) -> None:
        self._ends[start], self._starts[end] = end, start

    def _close(self, start: int) -> int:
        end = self._ends.pop(start)
        del self._starts[end]
        return end
