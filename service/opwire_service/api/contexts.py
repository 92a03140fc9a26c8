"""The REST routes for contexts and their batches."""

import asyncio
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from starlette.requests import HTTPConnection

from opwire.wire.errors import InvalidRequestError
from opwire.wire.messages import (
    MAX_MESSAGE_BYTES,
    PROTOCOL_VERSION,
    Batch,
    ContextInfo,
    MemoryStats,
    OpenContext,
    Replies,
)
from opwire_service.api.codec import decode, read_body, respond, sends_msgpack
from opwire_service.api.loop import on_this_loop
from opwire_service.api.openapi import described
from opwire_service.engine.engine import Engine
from opwire_service.engine.session import Session

router = APIRouter(prefix="/v1/contexts", tags=["contexts"])

Timeout = Annotated[float, Query(ge=0, le=30, description="Seconds to wait for the batch.")]


def engine_of(connection: HTTPConnection) -> Engine:
    engine: Engine = connection.app.state.engine
    return engine


@router.post("", **described(OpenContext, ContextInfo, 201))
async def open_context(request: Request) -> Response:
    """Open a context."""
    if body := await read_body(request, MAX_MESSAGE_BYTES):
        protocol = decode(body, OpenContext, msgpack=sends_msgpack(request.headers)).protocol
        if protocol not in (None, PROTOCOL_VERSION):
            raise InvalidRequestError(
                f"the client speaks protocol {protocol} and this server {PROTOCOL_VERSION}; "
                "upgrade the older of the two"
            )
    engine = engine_of(request)
    return respond(request.headers, engine.describe(engine.open().context), 201)


@router.get("/{context}", **described(answer=MemoryStats))
async def context_memory(request: Request, context: str) -> Response:
    """The context's memory figures."""
    return respond(request.headers, engine_of(request).find(context).context.memory_stats())


@router.delete("/{context}", **described(status=204))
async def close_context(request: Request, context: str) -> Response:
    """Close a context, freeing its tensors and dropping its queued work."""
    engine_of(request).close(context)
    return Response(status_code=204)


@router.post("/{context}/batches", **described(Batch, Replies))
async def submit_batch(request: Request, context: str, timeout: Timeout = 20) -> Response:
    """Queue a batch. One that has already arrived is not applied again."""
    engine, msgpack = engine_of(request), sends_msgpack(request.headers)
    session = engine.find(context)
    batch = decode(await read_body(request, MAX_MESSAGE_BYTES), Batch, msgpack=msgpack)
    session.submit(batch, engine.plans.for_msgpack if msgpack else engine.plans.for_json)
    return respond(request.headers, await _replies(session, batch.number, timeout))


@router.get("/{context}/batches/{number}", **described(answer=Replies))
async def await_batch(
    request: Request, context: str, number: int, timeout: Timeout = 20
) -> Response:
    """Wait for a batch to finish."""
    session = engine_of(request).find(context)
    return respond(request.headers, await _replies(session, number, timeout))


async def _replies(session: Session, number: int, timeout: float) -> Replies:
    finished = asyncio.Event()
    wake = on_this_loop(lambda _: finished.set())
    if session.watch(number, wake) is True:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await finished.wait()
        finally:
            session.unwatch(number, wake)
    return Replies(session.replies())
