"""The routes for one tensor of a context, such as a call by name has kept."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

import opwire
from opwire_service.api.calls.calling import call_function, serve_call
from opwire_service.api.calls.spellings import Encoding, FunctionCall, Outputs
from opwire_service.api.gate import tenancy_of
from opwire_service.api.openapi import described

router = APIRouter(prefix="/v1/contexts/{context}/handles", tags=["ops"])

Index = Annotated[str | None, Query(description="A part of it, as in `0,1:3`.")]


@router.get("/{handle}", **described(answer=Outputs))
async def read_handle(
    request: Request, context: str, handle: int, index: Index = None, encoding: Encoding = "data"
) -> Response:
    """Read a tensor, or a part of it."""
    call = FunctionCall([{"handle": handle, "index": index}], context=context, encoding=encoding)
    return await serve_call(
        request, lambda _, budget: call_function(request, opwire.asarray, call, budget)
    )


@router.delete("/{handle}", **described(status=204))
async def free_handle(request: Request, context: str, handle: int) -> Response:
    """Free a tensor. Work that has been sent already may still use it."""
    owner = tenancy_of(request).find(context).context
    if handle not in owner.registry.downloads:
        owner.registry.buffer(handle)  # which refuses one that is not known
    owner.free([handle])
    return Response(status_code=204)
