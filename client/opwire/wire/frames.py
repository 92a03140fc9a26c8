"""The usual WebSocket frame, a whole binary message, made and read without the general parser.

That parser takes as long as the rest of a small call does.
"""

import os
from collections.abc import Iterable

from websockets.frames import DATA_OPCODES, Frame, apply_mask  # type: ignore[attr-defined]

_WHOLE_BINARY = 0x82
_MASKED = 0x80
_MASK_BYTES = 4
# In place of a length, these say that it follows in two bytes, or in eight.
_TWO_BYTES, _EIGHT_BYTES = 126, 127


def frame_of(message: bytes, *, masked: bool) -> bytes:
    head = _head(len(message), masked)
    if not masked:
        return head + message
    mask = os.urandom(_MASK_BYTES)
    return head + mask + apply_mask(message, mask)


def frame_size(data: bytes | memoryview) -> int | None:
    """The bytes in the frame that `data` starts with, or None if its length has yet to come."""
    if len(data) < 2:
        return None
    size = data[1] & ~_MASKED
    head_bytes = {_TWO_BYTES: 4, _EIGHT_BYTES: 10}.get(size, 2)
    if len(data) < head_bytes:
        return None
    mask_bytes = _MASK_BYTES if data[1] & _MASKED else 0
    return (
        head_bytes + mask_bytes + (int.from_bytes(data[2:head_bytes]) if head_bytes > 2 else size)
    )


def _head(size: int, masked: bool) -> bytes:
    flag = _MASKED if masked else 0
    if size < _TWO_BYTES:
        return bytes((_WHOLE_BINARY, flag | size))
    if size < 2**16:
        return bytes((_WHOLE_BINARY, flag | _TWO_BYTES, size >> 8, size & 0xFF))
    return bytes((_WHOLE_BINARY, flag | _EIGHT_BYTES)) + size.to_bytes(8)


class Bypass:
    """Finds the reads that a parser need never see, by following how far it has got."""

    def __init__(self, *, masked: bool) -> None:
        self._masked = masked
        self._mask_bytes = _MASK_BYTES if masked else 0
        # Bytes that the parser has been given, and that are in no frame yet.
        self._pending = 0
        self._within_message = False

    def message_in(self, data: bytes) -> bytes | None:
        """The message, if `data` comes between two others and is exactly one short frame."""
        if self._pending or self._within_message or len(data) < 2 + self._mask_bytes:
            return None
        head_bytes = 4 if data[1] & ~_MASKED == _TWO_BYTES else 2
        start = head_bytes + self._mask_bytes
        if len(data) < start or data[:head_bytes] != _head(len(data) - start, self._masked):
            return None
        return apply_mask(data[start:], data[head_bytes:start]) if self._masked else data[start:]

    def note_fed(self, nbytes: int) -> None:
        self._pending += nbytes

    def note_parsed(self, events: Iterable[object]) -> None:
        """A length that was spelt the long way leaves bytes pending for good, which is safe."""
        for frame in events:
            if isinstance(frame, Frame):
                size = len(frame.data)
                self._pending -= len(_head(size, self._masked)) + self._mask_bytes + size
                if frame.opcode in DATA_OPCODES:
                    self._within_message = not frame.fin
