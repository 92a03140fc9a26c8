"""Bounds on the time and memory that a call by name takes in Python, outside the engine."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Annotated, Any

import msgspec

from opwire.array_api.views import rows
from opwire.wire.errors import ContextLostError, LimitError

MAX_VALUES = 2**24
# Values outside any tensor's `data`. A function takes a list whole, and others wait meanwhile.
MAX_BARE_VALUES = 2**21
# So many elements are converted in well under a millisecond.
PIECE_VALUES = 4096
# About what a number or an empty list takes once it is a Python object, with its copies.
VALUE_BYTES = 80
MAX_LINES = 2_000_000

_TURN_SECONDS = 0.0003
_FEW_BYTES = 4096
_FEW_VALUES, _FEW_LEVELS = 4096, 8
_Few = msgspec.Meta(max_length=_FEW_VALUES)
_decode_array = msgspec.msgpack.Decoder(Annotated[list[msgspec.Raw], _Few]).decode
_decode_map = msgspec.msgpack.Decoder(Annotated[dict[str, msgspec.Raw], _Few]).decode
# The first bytes of msgpack's containers.
_ARRAYS = frozenset({*range(0x90, 0xA0), 0xDC, 0xDD})
_MAPS = frozenset({*range(0x80, 0x90), 0xDE, 0xDF})

# These hold the engine's books, so no error may be raised in the middle of them.
_UNCOUNTED = ("opwire.runtime.", "opwire.wire.")
_ITERATE = rows.__code__
_TOO_LONG = "the call takes too many steps, or makes too many views; split it"


class Budget:
    """The memory and the interpreter's time that one call takes, until its caller hangs up."""

    def __init__(self, reserve: Callable[[int], None]) -> None:
        self.reserve = reserve
        # What to stop besides the call's own thread.
        self.on_cancel: Callable[[], object] = lambda: None
        self._cancelled = False
        self._values = 0
        self._turn_began = time.perf_counter()

    def cancel(self) -> None:
        self._cancelled = True
        self.on_cancel()

    def require_wanted(self) -> None:
        if self._cancelled:
            raise ContextLostError("the caller hung up")

    def pause(self) -> None:
        """Call between pieces of work, so that other threads need not wait to be switched to."""
        self.require_wanted()
        if time.perf_counter() - self._turn_began > _TURN_SECONDS:
            time.sleep(0)
            self._turn_began = time.perf_counter()

    def count(self, values: int) -> None:
        """Note values that are to be held as Python objects."""
        self._values += values
        if self._values > MAX_BARE_VALUES:
            raise LimitError(
                f"the call has over {MAX_BARE_VALUES} values outside tensors; send a long list "
                'as a tensor: {"dtype": "float32", "data": [...]}'
            )
        if self._values > _FEW_VALUES:
            self.reserve(VALUE_BYTES * values)


def decoded_bytes(body: bytearray, *, msgpack: bool) -> int:
    """Roughly the most that the body takes once decoded, which can be many times its size."""
    if len(body) <= _FEW_BYTES:
        return 0
    values = _msgpack_values(body) if msgpack else 1 + sum(map(body.count, b",[{"))
    if values > MAX_VALUES:
        raise LimitError(f"the body has over {MAX_VALUES} values; send tensors as bytes or base64")
    return 2 * len(body) + VALUE_BYTES * values


def _msgpack_values(body: bytearray) -> int:
    """The outer levels are counted. Below them, and in long lists, each byte may be a value."""
    values, level = 0, [memoryview(body)]
    for _ in range(_FEW_LEVELS):
        below: list[memoryview] = []
        for part in level:
            if part[0] not in _ARRAYS and part[0] not in _MAPS:
                values += 1
            elif values + len(below) > _FEW_VALUES or (items := _items(part)) is None:
                values += len(part)
            else:
                values += 1
                below += map(memoryview, items)
        level = below
    return values + sum(map(len, level))


def _items(container: memoryview) -> list[Any] | None:
    try:
        if container[0] in _ARRAYS:
            return list(_decode_array(container))
        return list(_decode_map(container).values())
    except (ValueError, RecursionError):
        return None


@contextmanager
def bounded_loops() -> Iterator[None]:
    """Refuse a function that runs too many of its own lines, as `unstack` of a huge view would.

    Views cost the engine nothing, so none of its limits would ever stop such a loop.
    """
    left = MAX_LINES

    def count_line(*_: object) -> Any:
        nonlocal left
        left -= 1
        if left < 0:
            raise LimitError(_TOO_LONG)
        return count_line

    def enter(frame: FrameType, *_: object) -> Any:
        # `tuple(x)` takes the memory for all of its items before it asks for the first.
        if frame.f_code is _ITERATE and frame.f_locals["x"].shape[:1] > (left,):
            raise LimitError(_TOO_LONG)
        module = frame.f_globals.get("__name__", "")
        return (
            count_line
            if module.startswith("opwire.") and not module.startswith(_UNCOUNTED)
            else None
        )

    outer = sys.gettrace()
    sys.settrace(enter)
    try:
        yield
    finally:
        sys.settrace(outer)
