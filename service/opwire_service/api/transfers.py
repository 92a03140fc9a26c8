"""The routes that stream bulk bytes straight into and out of buffers."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from opwire.wire.errors import InvalidRequestError
from opwire.wire.messages import UploadState
from opwire.wire.pieces import pieces_of
from opwire_service.api.codec import pieces_of_body, respond
from opwire_service.api.gate import tenancy_of
from opwire_service.api.openapi import described

router = APIRouter(prefix="/v1/contexts/{context}", tags=["transfers"])

Offset = Annotated[int, Query(ge=0, description="The first byte, for resuming.")]


@router.put("/uploads/{handle}", **described(bytes, UploadState))
async def upload(request: Request, context: str, handle: int, offset: Offset = 0) -> Response:
    """Fill a buffer that a batch has reserved."""
    tenancy = tenancy_of(request)
    state = tenancy.find(context).context.registry.upload(handle).state
    # If the request breaks off, what arrived is kept, and the client resumes from there.
    async for piece in pieces_of_body(request):
        # Looked up each time, so that a stalled upload holds no memory once it is freed.
        tenancy.find(context).context.registry.upload(handle).write(offset, piece)
        offset += len(piece)
    return respond(request.headers, state)


@router.get("/uploads/{handle}", **described(answer=UploadState))
async def upload_state(request: Request, context: str, handle: int) -> Response:
    """How much of an upload has arrived."""
    registry = tenancy_of(request).find(context).context.registry
    return respond(request.headers, registry.upload(handle).state)


@router.get("/downloads/{handle}", response_class=Response, **described(answer=bytes))
async def download(request: Request, context: str, handle: int, offset: Offset = 0) -> Response:
    """The bytes that a batch's read holds under this handle."""
    owner = tenancy_of(request).find(context).context
    size = owner.registry.download(handle).array.nbytes
    if offset > size:
        raise InvalidRequestError(f"offset {offset} is past the download's {size} bytes")

    async def pieces() -> AsyncIterator[bytes]:
        position = offset
        while position < size and (snapshot := owner.registry.downloads.get(handle)):
            # A copy, and no reference kept while sending: the socket may stall past a free.
            piece = bytes(next(pieces_of(snapshot.array, position)))
            del snapshot
            position += len(piece)
            owner.renew()
            yield piece
            await asyncio.sleep(0)  # or a fast reader would keep every other request waiting

    headers = {"content-length": str(size - offset)}
    return StreamingResponse(pieces(), headers=headers, media_type="application/octet-stream")
