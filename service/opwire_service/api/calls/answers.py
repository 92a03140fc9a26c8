"""Writes the results of a call by name. Long ones are encoded, and then sent, a piece at a time."""

import asyncio
import base64
import math
import os
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import msgspec
import numpy as np
from fastapi import Response
from starlette.requests import HTTPConnection
from starlette.types import Receive, Scope, Send

from opwire.prims import dtypes
from opwire.prims.layout import Shape
from opwire.wire.messages import MSGPACK
from opwire.wire.pieces import Array, bytes_of
from opwire_service.api import codec
from opwire_service.api.calls.bounds import PIECE_VALUES, Budget
from opwire_service.api.calls.spellings import Encoding, Outputs
from opwire_service.api.connections import connection_of
from opwire_service.engine.memory.account import Account

# A multiple of three, so that the pieces' base64 joins up.
_PIECE_BYTES = 3 * 2**16
# msgpack's heads for text and for bytes whose length takes four bytes.
_TEXT_32, _BYTES_32 = b"\xdb", b"\xc6"


def write_float(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def values_in(shape: Shape, encoding: Encoding) -> int:
    """How many elements a tensor is written as. Each empty list counts as one."""
    if encoding == "nested" and 0 in shape:
        return math.prod(shape[: shape.index(0)])
    return math.prod(shape)


class Writer:
    def __init__(self, encoding: Encoding, budget: Budget, *, msgpack: bool) -> None:
        self.encoding = encoding
        self.writes_lists = encoding != "base64" and not msgpack
        self._msgpack = msgpack
        self._budget = budget
        self._values_left = PIECE_VALUES
        self._put_off: list[Array] = []
        self._mark = b""

    def response(self, outputs: list[Any], account: Account) -> Response:
        """`outputs` is plain data, with arrays for tensors."""
        encode = msgspec.msgpack.encode if self._msgpack else msgspec.json.encode
        outline = encode(Outputs(outputs), enc_hook=self._outline)
        media_type = MSGPACK if self._msgpack else "application/json"
        if not self._put_off:
            return Response(outline, media_type=media_type)
        with ExitStack() as held:
            reserve, pieces = held.enter_context(account.reserving()), deque[bytes]()
            for piece in _joined(self._filled_in(outline)):
                reserve(len(piece))
                pieces.append(piece)
            return _LongResponse(pieces, media_type, held.pop_all())

    def _outline(self, array: Array) -> dict[str, Any]:
        """A tensor, with a mark in place of its elements once there have been many."""
        self._values_left -= values_in(array.shape, self.encoding)
        elements: Any
        if self._values_left < 0:
            self._mark = self._mark or os.urandom(16)
            self._put_off.append(array)
            elements = msgspec.Raw(self._mark)
        elif self.writes_lists:
            elements = _numbers(self._as_listed(array))
        elif self.encoding == "base64":
            elements = base64.b64encode(bytes_of(array)).decode()
        else:
            elements = bytes_of(array)
        field = "base64" if self.encoding == "base64" else "data"
        return {"dtype": array.dtype.name, "shape": array.shape, field: elements}

    def _as_listed(self, array: Array) -> Array:
        return array if self.encoding == "nested" else array.reshape(-1)

    def _filled_in(self, outline: bytes) -> Iterator[bytes | memoryview]:
        first, *rest = outline.split(self._mark)
        yield first
        for array, after in zip(self._put_off, rest, strict=True):
            pieces = _listed(self._as_listed(array)) if self.writes_lists else self._bytes(array)
            for piece in pieces:
                if len(piece) > 1:
                    self._budget.pause()
                yield piece
            yield after

    def _bytes(self, array: Array) -> Iterator[bytes | memoryview]:
        raw, as_text = bytes_of(array), self.encoding == "base64"
        head, size = (_TEXT_32, -(-len(raw) // 3) * 4) if as_text else (_BYTES_32, len(raw))
        yield head + size.to_bytes(4, "big") if self._msgpack else b'"'
        for start in range(0, len(raw), _PIECE_BYTES):
            piece = raw[start : start + _PIECE_BYTES]
            yield base64.b64encode(piece) if as_text else piece
        yield b"" if self._msgpack else b'"'


def _listed(array: Array) -> Iterator[bytes]:
    """The array as JSON's nested lists."""
    if values_in(array.shape, "nested") <= PIECE_VALUES:
        yield msgspec.json.encode(_numbers(array))
        return
    rows = PIECE_VALUES // values_in(array.shape[1:], "nested")
    for start in range(0, len(array), rows or 1):
        yield b"," if start else b"["
        if rows:
            yield msgspec.json.encode(_numbers(array[start : start + rows]))[1:-1]
        else:
            yield from _listed(array[start])
    yield b"]"


def _numbers(array: Array) -> Any:
    if array.dtype in dtypes.COMPLEX:
        array = np.stack([array.real, array.imag], axis=-1)
    if np.isfinite(array).all():
        return array.tolist()
    spelled = np.array(list(map(write_float, array.reshape(-1).tolist())), object)
    return spelled.reshape(array.shape).tolist()


def _joined(pieces: Iterator[bytes | memoryview]) -> Iterator[bytes]:
    """The same bytes, in pieces that are each worth a write."""
    waiting, size = [], 0
    for piece in pieces:
        waiting.append(piece)
        if (size := size + len(piece)) >= _PIECE_BYTES:
            yield b"".join(waiting)
            waiting, size = [], 0
    yield b"".join(waiting)


class _LongResponse(Response):
    """Its bytes count against the quota until they have gone, or their reader has stalled."""

    def __init__(self, pieces: deque[bytes], media_type: str, held: ExitStack) -> None:
        length = str(sum(map(len, pieces)))
        super().__init__(headers={"content-length": length}, media_type=media_type)
        self._pieces = pieces
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._held:
            try:
                async with asyncio.timeout(codec.STALL_SECONDS) as stall:
                    head = {"status": self.status_code, "headers": self.raw_headers}
                    await send({"type": "http.response.start", **head})
                    while self._pieces:
                        await asyncio.sleep(0)  # or a fast reader would keep all others waiting
                        body = {"body": self._pieces.popleft(), "more_body": bool(self._pieces)}
                        await send({"type": "http.response.body", **body})
                        stall.reschedule(asyncio.get_running_loop().time() + codec.STALL_SECONDS)
            except TimeoutError:
                connection_of(HTTPConnection(scope)).drop()
