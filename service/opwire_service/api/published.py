"""The routes for published tensors. A name travels in a body or a query, never in a path."""

from fastapi import APIRouter, Request, Response

from opwire.wire.messages import Found, Lookup, Publish, Published, PublishedList
from opwire_service.api.codec import read_message, respond
from opwire_service.api.gate import tenancy_of
from opwire_service.api.loop import in_thread
from opwire_service.api.openapi import described
from opwire_service.engine import publishing

router = APIRouter(prefix="/v1", tags=["published"])


@router.post("/contexts/{context}/publish", **described(Publish, Published))
async def publish(request: Request, context: str) -> Response:
    """Store tensors of the context on the server's disk, for all of the tenant's contexts."""
    tenancy = tenancy_of(request)
    owner, wanted = tenancy.find(context).context, await read_message(request, Publish)
    stored = await in_thread(tenancy, lambda: publishing.publish(tenancy, owner, wanted))
    return respond(request.headers, stored)


@router.post("/contexts/{context}/lookup", **described(Lookup, Found))
async def lookup(request: Request, context: str) -> Response:
    """Give the context read-only handles to published tensors."""
    tenancy = tenancy_of(request)
    owner, wanted = tenancy.find(context).context, await read_message(request, Lookup)
    found = await in_thread(tenancy, lambda: publishing.lookup(tenancy, owner, wanted))
    return respond(request.headers, found)


@router.get("/published", **described(answer=PublishedList))
async def list_published(request: Request) -> Response:
    """What the tenant has published."""
    tenancy = tenancy_of(request)
    return respond(request.headers, PublishedList(await in_thread(tenancy, tenancy.weights.names)))


@router.delete("/published", **described(status=204))
async def unpublish(request: Request, name: str) -> Response:
    """Delete what is published under a name. Contexts that hold its tensors keep them."""
    tenancy = tenancy_of(request)
    await in_thread(tenancy, lambda: tenancy.weights.delete(name))
    return Response(status_code=204)
