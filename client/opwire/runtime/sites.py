"""Numbers for the lines of the user's program, so that a late error can name the one at fault."""

import linecache
import os
import sys
from itertools import count
from types import CodeType, FrameType

# Folders whose lines are not the user's.
_libraries = [os.path.dirname(os.path.dirname(__file__)) + os.sep]  # noqa: PTH120

_numbers: dict[tuple[int, int], int] = {}
# Holding each code object keeps its id from being used again.
_places: dict[int, tuple[CodeType, int]] = {}
_next_number = count(1).__next__


class _IsOurs(dict[str, bool]):
    def __missing__(self, filename: str) -> bool:
        return self.setdefault(filename, filename.startswith(tuple(_libraries)))


_is_ours = _IsOurs()


def pass_over(folder: str) -> None:
    """Name the callers of this folder's code, as for opwire's own."""
    _libraries.append(folder + os.sep)
    _is_ours.clear()


def calling_site(depth: int) -> int:
    """The number of the nearest calling line outside opwire, at least `depth` frames up."""
    frame: FrameType = sys._getframe(depth)
    while _is_ours[(code := frame.f_code).co_filename] and (outer := frame.f_back):
        frame = outer
    # Hashing a code object and working out a line number are both slow.
    key = (id(code), frame.f_lasti)
    number = _numbers.get(key)
    if number is None:
        number = _next_number()
        _places[number] = (code, frame.f_lineno)
        _numbers[key] = number
    return number


def place_of(number: int) -> str:
    """The file, the line's number and its text."""
    if number not in _places:
        return ""
    code, line = _places[number]
    text = linecache.getline(code.co_filename, line).strip()
    return f'"{code.co_filename}", line {line}' + (f": {text}" if text else "")


def describe_site(number: int) -> str:
    """Text to append to an error's message."""
    return f"\n  queued at {place_of(number)}" if number in _places else ""
