"""The REST routes for contexts and their batches."""

import asyncio
from contextlib import nullcontext, suppress
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from opwire.wire.errors import InvalidRequestError, ServerUnreachableError
from opwire.wire.messages import (
    MAX_MESSAGE_BYTES,
    PROTOCOL_VERSION,
    Batch,
    ContextInfo,
    MemoryStats,
    OpenContext,
    Replies,
)
from opwire.wire.processes import PROCESS_HEADER
from opwire_service.api import intake, pool
from opwire_service.api.codec import (
    declared_size,
    decode_body,
    read_body,
    read_message,
    respond,
    respond_with_replies,
)
from opwire_service.api.gate import engine_of, tenancy_of
from opwire_service.api.loop import on_this_loop
from opwire_service.api.openapi import described
from opwire_service.engine.owners import Owner
from opwire_service.engine.session import Session

router = APIRouter(prefix="/v1/contexts", tags=["contexts"])

_ROOM_SECONDS = 5.0

Timeout = Annotated[float, Query(ge=0, le=30, description="Seconds to wait for the batch.")]


@router.post("", **described(OpenContext, ContextInfo, 201))
async def open_context(request: Request) -> Response:
    """Open a context."""
    wanted = await read_message(request, OpenContext)
    if wanted.protocol not in (None, *range(1, PROTOCOL_VERSION + 1)):
        raise InvalidRequestError(
            f"the client speaks protocol {wanted.protocol} and this server {PROTOCOL_VERSION}; "
            "upgrade the older of the two"
        )
    if not pool.takes_contexts(request):
        raise ServerUnreachableError("the server is drained or stopping, and opens no new contexts")
    session = tenancy_of(request).open(wanted.lease, pool.id_suffix(request))
    session.context.owner = Owner.named(request.headers.get(PROCESS_HEADER, ""))
    info = engine_of(request).describe(session.context)
    info.protocol = wanted.protocol or info.protocol
    info.kept = tenancy_of(request).kept.prefixes()
    info.ring = request.app.state.rings.name(request.scope["server"][1])
    return respond(request.headers, info, 201)


@router.get("/{context}", **described(answer=MemoryStats))
async def context_memory(request: Request, context: str) -> Response:
    """The context's memory figures."""
    return respond(request.headers, tenancy_of(request).find(context).context.memory_stats())


@router.delete("/{context}/peak", **described(answer=MemoryStats))
async def reset_peak(request: Request, context: str) -> Response:
    """Start `peak_bytes` again from what the context holds now."""
    return respond(request.headers, tenancy_of(request).find(context).context.reset_peak())


@router.post("/{context}/batches", **described(Batch, Replies))
async def submit_batch(request: Request, context: str, timeout: Timeout = 20) -> Response:
    """Queue a batch. One that has already arrived is not applied again."""
    tenancy = tenancy_of(request)
    session, size = tenancy.find(context), declared_size(request, MAX_MESSAGE_BYTES)
    size = MAX_MESSAGE_BYTES if size is None else size
    # The sender's heartbeats are held up behind this batch, so it must be back within its lease.
    most_wait = min(_ROOM_SECONDS, session.context.lease / 4)
    is_large = size > intake.LARGE_BYTES
    async with intake.receiving(tenancy, size, most_wait) if is_large else nullcontext():
        number = await _take_batch(request, session, most_wait)
    await _await_reply(session, number, timeout)
    return respond_with_replies(request.headers, session)


@router.get("/{context}/batches/{number}", **described(answer=Replies))
async def await_batch(
    request: Request, context: str, number: int, timeout: Timeout = 20
) -> Response:
    """Wait for a batch to finish."""
    session = tenancy_of(request).find(context)
    await _await_reply(session, number, timeout)
    return respond_with_replies(request.headers, session)


async def _take_batch(request: Request, session: Session, most_wait: float) -> int:
    """Returns only the batch's number, so that waiting for its reply keeps none of its bytes."""
    tenancy, context = tenancy_of(request), session.context
    body = await read_body(request, MAX_MESSAGE_BYTES, lambda _: context.note_batch_bytes())
    await intake.await_room(tenancy, most_wait)
    batch = decode_body(request, body, Batch)
    await intake.submit(tenancy, session, batch, len(body))
    return batch.number


async def _await_reply(session: Session, number: int, timeout: float) -> None:
    finished = asyncio.Event()
    wake = on_this_loop(lambda _: finished.set())
    if session.watch(number, wake) is True:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await finished.wait()
        finally:
            session.unwatch(number, wake)
