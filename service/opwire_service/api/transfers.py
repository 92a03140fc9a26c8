"""The routes that stream bulk bytes straight into and out of buffers."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from opwire.wire.errors import InvalidRequestError
from opwire.wire.messages import KeptList, Silence, UploadState
from opwire_service.api.codec import pieces_of_body, respond
from opwire_service.api.connections import connection_of
from opwire_service.api.gate import tenancy_of
from opwire_service.api.loop import on_this_loop
from opwire_service.api.openapi import described
from opwire_service.engine.memory.registry import Downloads

router = APIRouter(prefix="/v1/contexts/{context}", tags=["transfers"])

Offset = Annotated[int, Query(ge=0, description="The first byte, for resuming.")]
Keep = Annotated[bool, Query(description="Whether the server may keep a copy, to be recalled.")]
Timeout = Annotated[float, Query(ge=0, le=30, description="Seconds to wait for the read.")]


@router.put("/uploads/{handle}", **described(bytes, UploadState))
async def upload(
    request: Request, context: str, handle: int, offset: Offset = 0, keep: Keep = False
) -> Response:
    """Fill a buffer that a batch has reserved."""
    tenancy = tenancy_of(request)
    state = tenancy.find(context).context.registry.upload(handle).state
    # If the request breaks off, what arrived is kept, and the client resumes from there.
    async for piece in pieces_of_body(request):
        # Looked up each time, so that a stalled upload holds no memory once it is freed.
        filling, before = tenancy.find(context).context.registry.upload(handle), state.received
        filling.write(offset, piece)
        if keep:
            tenancy.kept.keep_chunks(filling, before, context)
        del filling
        offset += len(piece)
    return respond(request.headers, state)


@router.get("/uploads/{handle}", **described(answer=UploadState))
async def upload_state(request: Request, context: str, handle: int) -> Response:
    """How much of an upload has arrived."""
    registry = tenancy_of(request).find(context).context.registry
    return respond(request.headers, registry.upload(handle).state)


@router.get("/kept", **described(answer=KeptList))
async def kept(request: Request, context: str) -> Response:
    """The copies of its tenant's uploads that a batch could recall now."""
    tenancy = tenancy_of(request)
    tenancy.find(context)
    return respond(request.headers, KeptList(tenancy.kept.prefixes() or b""))


@router.get("/silence", **described(answer=Silence))
async def silence(request: Request, context: str) -> Response:
    """How long ago a byte of a batch last arrived, which tells a slow link from a dead one."""
    heard_at = tenancy_of(request).find(context).context.batch_bytes_at
    return respond(request.headers, Silence(time.monotonic() - heard_at))


@router.get("/downloads/{handle}", response_class=Response, **described(answer=bytes))
async def download(
    request: Request, context: str, handle: int, offset: Offset = 0, timeout: Timeout = 0
) -> Response:
    """The bytes that a batch's read holds under this handle."""
    owner, connection = tenancy_of(request).find(context).context, connection_of(request)
    if timeout:
        await _await_read(request, owner.registry.downloads, handle, timeout)
    size = owner.registry.download(handle).array.nbytes
    if offset > size:
        raise InvalidRequestError(f"offset {offset} is past the download's {size} bytes")

    async def pieces() -> AsyncIterator[bytes]:
        position = offset
        while position < size and (snapshot := owner.registry.downloads.get(handle)):
            piece = next(source := snapshot.pieces(position))
            position += len(piece)
            # What must wait is a copy, and no reference is kept: the socket may stall past a free.
            rest = bytes(piece[connection.send_without_keeping(piece) :])
            del snapshot, source, piece
            owner.renew()
            if rest:
                yield rest
                yield b""  # which waits until the socket has taken it
            await asyncio.sleep(0)  # or a fast reader would keep every other request waiting
        if position < size:  # it was freed meanwhile
            connection.drop()

    headers = {"content-length": str(size - offset)}
    return StreamingResponse(pieces(), headers=headers, media_type="application/octet-stream")


async def _await_read(request: Request, downloads: Downloads, handle: int, timeout: float) -> None:
    """A client whose read has failed hangs up."""

    async def hang_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    gone = asyncio.create_task(hang_up())
    wake = on_this_loop(lambda _: gone.cancel())
    downloads.watchers[wake] = handle
    try:
        if downloads.get(handle) is None:
            await asyncio.wait([gone], timeout=timeout)
    finally:
        del downloads.watchers[wake]
        gone.cancel()
