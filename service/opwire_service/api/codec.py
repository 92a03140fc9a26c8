"""Bodies in msgpack or JSON, whichever the request uses."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, TypeVar

import msgspec
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect

from opwire.wire.errors import (
    ContextLostError,
    InvalidRequestError,
    LimitError,
    NotFoundError,
    OpwireError,
)
from opwire.wire.messages import (
    MAX_INLINE_BYTES,
    MAX_MESSAGE_BYTES,
    MSGPACK,
    ErrorBody,
    Failure,
    Replies,
    Reply,
    encode,
)
from opwire_service.api import intake
from opwire_service.engine.session import Session

Message = TypeVar("Message")

STALL_SECONDS = 60.0
_ROOM_SECONDS = 5.0


def sends_msgpack(headers: Headers) -> bool:
    """Anything else is read as JSON, so that plain `curl -d` works."""
    return "msgpack" in headers.get("content-type", "").lower()


def accepts_msgpack(headers: Headers) -> bool:
    accept = headers.get("accept", "").lower()
    return "msgpack" in accept or ("json" not in accept and sends_msgpack(headers))


async def pieces_of_body(request: Request) -> AsyncIterator[bytes]:
    """The body as it arrives. One that stalls is refused, so that it holds nothing for long."""
    pieces = request.stream()
    try:
        while True:
            async with asyncio.timeout(STALL_SECONDS):
                piece = await anext(pieces, None)
            if piece is None:
                return
            yield piece
    except TimeoutError:
        raise LimitError(f"no byte of the body came for {STALL_SECONDS:g} seconds") from None
    except ClientDisconnect:
        raise InvalidRequestError("the request ended early") from None


def declared_size(request: Request, limit: int) -> int | None:
    size = request.headers.get("content-length")
    if size is not None and int(size) > limit:
        raise _too_long(limit)
    return None if size is None else int(size)


async def read_body(
    request: Request, limit: int, on_piece: Callable[[int], object] | None = None
) -> bytearray:
    declared_size(request, limit)
    body = bytearray()
    async for piece in pieces_of_body(request):
        if len(body) + len(piece) > limit:
            raise _too_long(limit)
        if on_piece:
            on_piece(len(piece))
        body += piece
    return body


async def read_message(request: Request, kind: type[Message]) -> Message:
    is_chunked = "transfer-encoding" in request.headers
    size = declared_size(request, MAX_MESSAGE_BYTES) or MAX_MESSAGE_BYTES * is_chunked
    turn = intake.receiving(request.scope["tenancy"], size, _ROOM_SECONDS)
    async with turn if size > intake.LARGE_BYTES else nullcontext():
        return decode_body(request, await read_body(request, MAX_MESSAGE_BYTES), kind)


def decode_body(request: Request, body: bytearray, kind: type[Message]) -> Message:
    """An empty body stands for a message with every field left out."""
    return decode(body or "{}", kind, msgpack=bool(body) and sends_msgpack(request.headers))


def _too_long(limit: int) -> LimitError:
    return LimitError(f"the body is over {limit} bytes; send large tensors as uploads")


@cache
def _decoder(kind: Any, *, msgpack: bool) -> Any:
    return (msgspec.msgpack if msgpack else msgspec.json).Decoder(kind).decode


def decode(body: bytes | bytearray | str, kind: type[Message], *, msgpack: bool) -> Message:
    try:
        if not msgpack and not isinstance(body, str):
            body = body.decode("utf-8-sig")
        message: Message = _decoder(kind, msgpack=msgpack)(body)  # type: ignore[arg-type]
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        if msgpack:
            raise InvalidRequestError(f"the msgpack body is not valid: {error}") from None
        raise invalid_json(str(error), body if isinstance(body, str) else "") from None
    return message


def invalid_json(reason: str, text: str) -> InvalidRequestError:
    bare = "NaN" in text or "Infinity" in text
    hint = '; JSON has no NaN or Infinity, so write "nan", "inf" or "-inf"' if bare else ""
    return InvalidRequestError(f"the JSON body is not valid: {reason}{hint}")


def respond(headers: Headers, message: object, status: int = 200) -> Response:
    if accepts_msgpack(headers):
        return Response(encode(message), status, media_type=MSGPACK)
    return Response(msgspec.json.encode(message), status, media_type="application/json")


def respond_with_replies(headers: Headers, session: Session) -> Response:
    """Unacknowledged replies can add up to much, and are then encoded one at a time."""
    replies, msgpack = session.replies(), accepts_msgpack(headers)
    if len(replies) < 2 or sum(len(x) for reply in replies for x in reply.data) <= MAX_INLINE_BYTES:
        return respond(headers, Replies(replies))
    # A stalled reader must not keep what has stopped counting against the quota.
    numbers, source, context = [x.number for x in replies], weakref.ref(session), session.context

    def encoded(number: int) -> bytes:
        if (reply := (owner := source()) and owner.reply_to(number)) is None:
            gone = NotFoundError("the reply has been acknowledged")
            reply = Reply(
                number,
                error=failure_of(ContextLostError(context.farewell) if context.closed else gone),
            )
        if msgpack:
            return encode(reply)
        return msgspec.json.encode(reply) + (b"]}" if number == numbers[-1] else b",")

    async def pieces() -> AsyncIterator[bytes]:
        # In msgpack: a map of one, its key, and the head of an array with a 4-byte length.
        yield b"\x81\xa7replies\xdd" + len(numbers).to_bytes(4) if msgpack else b'{"replies":['
        for number in numbers:
            yield encoded(number)
            yield b""  # which waits until the socket has taken it
            await asyncio.sleep(0)

    return StreamingResponse(pieces(), media_type=MSGPACK if msgpack else "application/json")


def failure_of(error: OpwireError) -> Failure:
    return Failure(error.code, str(error).encode(errors="replace").decode())


def refusal(headers: Headers, error: OpwireError, status: int | None = None) -> Response:
    return respond(headers, ErrorBody(failure_of(error)), status or error.status)
