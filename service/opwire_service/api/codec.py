"""Bodies in msgpack or JSON, whichever the request uses."""

from functools import cache
from typing import Any, TypeVar

import msgspec
from fastapi import Request, Response
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect

from opwire.wire.errors import InvalidRequestError, LimitError, OpwireError
from opwire.wire.messages import MSGPACK, ErrorBody, Failure, encode

Message = TypeVar("Message")


def sends_msgpack(headers: Headers) -> bool:
    """Anything else is read as JSON, so that plain `curl -d` works."""
    return "msgpack" in headers.get("content-type", "").lower()


def accepts_msgpack(headers: Headers) -> bool:
    accept = headers.get("accept", "").lower()
    return "msgpack" in accept or ("json" not in accept and sends_msgpack(headers))


async def read_body(request: Request, limit: int) -> bytearray:
    body = bytearray()
    try:
        if int(request.headers.get("content-length", 0)) <= limit:
            async for piece in request.stream():
                body += piece
                if len(body) > limit:
                    break
            else:
                return body
    except ClientDisconnect:
        raise InvalidRequestError("the request ended early") from None
    raise LimitError(f"the body is over {limit} bytes; send large tensors as uploads")


@cache
def _decoder(kind: Any, *, msgpack: bool) -> Any:
    return (msgspec.msgpack if msgpack else msgspec.json).Decoder(kind).decode


def decode(body: bytes | bytearray | str, kind: type[Message], *, msgpack: bool) -> Message:
    try:
        if not msgpack and not isinstance(body, str):
            body = body.decode("utf-8-sig")
        message: Message = _decoder(kind, msgpack=msgpack)(body)  # type: ignore[arg-type]
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise InvalidRequestError(
            f"the {'msgpack' if msgpack else 'JSON'} body is not valid: {error}"
        ) from None
    return message


def respond(headers: Headers, message: object, status: int = 200) -> Response:
    if accepts_msgpack(headers):
        return Response(encode(message), status, media_type=MSGPACK)
    return Response(msgspec.json.encode(message), status, media_type="application/json")


def failure_of(error: OpwireError) -> Failure:
    return Failure(error.code, str(error).encode(errors="replace").decode())


def refusal(headers: Headers, error: OpwireError, status: int | None = None) -> Response:
    return respond(headers, ErrorBody(failure_of(error)), status or error.status)
