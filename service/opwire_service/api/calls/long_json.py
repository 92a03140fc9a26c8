"""Decodes a long JSON body a window at a time.

A decoder holds the interpreter until it returns, and every other tenant would wait for it. So this
only finds where the body can be cut, and gives msgspec one run of whole items after another.
"""

import codecs
import re
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from opwire.wire.errors import InvalidRequestError
from opwire_service.api.calls.bounds import Budget
from opwire_service.api.codec import invalid_json

WINDOW_BYTES = 2**15
_MAX_DEPTH = 64
_LONGEST_ESCAPE = len(r"\u002B")

_IS_MARK = bytes(byte in b'",[]{}' for byte in range(256))
_DEPTH_STEP = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int32)
_BRACKETS = {b"[": b"]", b"{": b"}"}
_SPACE = re.compile(rb"[ \t\r\n]*")
_NUMBER_OR_WORD = re.compile(rb"[\w.+-]*")


class LongList:
    """A list that stays in the body, and is decoded as it is read."""

    def __init__(self, reader: "_Reader") -> None:
        self._reader = reader
        # Each is a run of items in the body, or a list of one item that is long itself.
        self.parts: list[slice | list[Any]] = []
        self.length = 0

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        for run in self.runs():
            yield from run

    def runs(self) -> Iterator[list[Any]]:
        for part in self.parts:
            yield self._reader.decode(part, b"[") if isinstance(part, slice) else part


def decode_long(body: bytearray, budget: Budget) -> Any:
    """The body's value, with a `LongList` for each long list and bytes for a long `base64`."""
    reader = _Reader(body, budget)
    value, end = reader.value(len(codecs.BOM_UTF8) * body.startswith(codecs.BOM_UTF8), 0)
    if (end := reader.skip_space(end)) < len(body):
        raise _malformed("trailing characters", end)
    return value


class _Reader:
    def __init__(self, body: bytearray, budget: Budget) -> None:
        self._body = body
        self._budget = budget

    def decode(self, span: slice, opening: bytes = b"") -> Any:
        self._budget.pause()
        text = opening + self._body[span] + _BRACKETS.get(opening, opening)
        try:
            return msgspec.json.decode(text)
        except ValueError as error:
            shift = span.start - len(opening)
            reason = re.sub(r"(?<=\(byte )\d+", lambda at: str(int(at[0]) + shift), str(error))
            raise invalid_json(reason, text.decode(errors="replace")) from None

    def skip_space(self, at: int) -> int:
        while (end := _end_of(_SPACE, self._body, at)) == at + WINDOW_BYTES:
            at = end
        return end

    def value(self, at: int, depth: int, key: str = "") -> tuple[Any, int]:
        """The value that starts at `at`, and where it ends."""
        first = self._byte(at := self.skip_space(at))
        if first in _BRACKETS:
            return self._container(at + 1, first, depth + 1)
        if first != b'"':
            if (end := _end_of(_NUMBER_OR_WORD, self._body, at)) == at:
                raise _malformed("expected a value", at)
            return self.decode(slice(at, end)), end
        spans = list(self._string_spans(at + 1))
        end = spans[-1].stop
        if key == "base64":
            return self._base64(spans), end + 1
        self._budget.count(end - at)
        return self.decode(slice(at + 1, end), b'"'), end + 1

    def _container(self, at: int, opening: bytes, depth: int) -> tuple[Any, int]:
        if depth > _MAX_DEPTH:
            raise _malformed(f"nested over {_MAX_DEPTH} deep", at)
        items, members = LongList(self), dict[str, Any]()
        is_list, closing = opening == b"[", _BRACKETS[opening]
        if self._byte(at := self.skip_space(at)) == closing:
            return [] if is_list else {}, at + 1
        while True:
            length, count, marks = self._whole_items(at := self.skip_space(at))
            if length and is_list:
                items.parts.append(slice(at, at + length))
                items.length += count
            elif length:
                self._budget.count(marks)
                members |= self.decode(slice(at, at + length), opening)
            elif is_list:
                item, at = self.value(at, depth)
                items.parts.append([item])
                items.length += 1
            else:
                key, at = self._key(at, depth)
                members[key], at = self.value(at, depth, key)
            after = self._byte(at := self.skip_space(at + length))
            if after == closing:
                return items if is_list else members, at + 1
            if after != b",":
                raise _malformed(f"expected ',' or '{closing.decode()}'", at)
            at += 1

    def _key(self, at: int, depth: int) -> tuple[str, int]:
        if self._byte(at) != b'"':
            raise _malformed("object keys must be strings", at)
        key, at = self.value(at, depth)
        if self._byte(at := self.skip_space(at)) != b":":
            raise _malformed("expected ':'", at)
        return key, at + 1

    def _whole_items(self, at: int) -> tuple[int, int, int]:
        """Of the items that end within a window: their length, number and punctuation marks."""
        window = self._window(at)
        places = np.flatnonzero(np.frombuffer(window.translate(_IS_MARK), np.bool_))
        marks = np.frombuffer(window, np.uint8)[places]
        outside = ~np.logical_xor.accumulate(marks == ord('"'))
        depths = np.cumsum(_DEPTH_STEP[marks] * outside)
        is_end = (depths == 0) & outside & (marks == ord(","))
        if (closed := np.flatnonzero(depths < 0)).size:
            is_end[closed[0]], is_end[closed[0] + 1 :] = True, False
        ends = np.flatnonzero(is_end)
        return (int(places[ends[-1]]), ends.size, int(ends[-1]) + 1) if ends.size else (0, 0, 0)

    def _string_spans(self, at: int) -> Iterator[slice]:
        """A string's text up to its closing quote, never cut inside an escape."""
        while (end := (window := self._window(at)).find(b'"')) < 0:
            if len(window) < WINDOW_BYTES:
                raise _malformed("a string has no end", len(self._body))
            escape = window.rfind(b"\\", -_LONGEST_ESCAPE)
            yield slice(at, at := at + (len(window) if escape < 0 else escape))
        yield slice(at, at + end)

    def _base64(self, spans: list[slice]) -> bytearray:
        self._budget.reserve(spans[-1].stop - spans[0].start)
        decoded, text = bytearray(), ""
        for span in spans:
            text += self.decode(span, b'"')
            # The last group of four waits, so that padding is taken only at the very end.
            cut = len(text) if span is spans[-1] else max(len(text) // 4 - 1, 0) * 4
            if span is not spans[-1] and text[:cut].endswith("="):
                raise InvalidRequestError("`base64` has padding before its end")
            decoded += msgspec.convert(text[:cut], bytes)
            text = text[cut:]
        return decoded

    def _window(self, at: int) -> bytearray:
        """The next bytes, with no escape left that could be taken for a string's end."""
        self._budget.pause()
        window = self._body[at : at + WINDOW_BYTES]
        return window.replace(rb"\\", b"__").replace(rb"\"", b"__") if b"\\" in window else window

    def _byte(self, at: int) -> bytes:
        return bytes(self._body[at : at + 1])


def _end_of(pattern: re.Pattern[bytes], body: bytearray, at: int) -> int:
    match = pattern.match(body, at, at + WINDOW_BYTES)
    assert match is not None  # each pattern matches nothing at all too
    return match.end()


def _malformed(what: str, at: int) -> InvalidRequestError:
    return invalid_json(f"JSON is malformed: {what} (byte {at})", "")
