"""The routes for published and shared tensors. A name never travels in a path."""

from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from opwire.wire.errors import InvalidRequestError
from opwire.wire.messages import Found, Lookup, Publish, Published, PublishedList, Share, View
from opwire_service.api.calls.bounds import Budget
from opwire_service.api.calls.calling import as_refusals
from opwire_service.api.calls.function_call import Invocation
from opwire_service.api.calls.spellings import FunctionCall, Publication, ToPublish
from opwire_service.api.codec import read_message, respond
from opwire_service.api.examples import PUBLISH
from opwire_service.api.gate import engine_of, tenancy_of
from opwire_service.api.loop import in_thread
from opwire_service.api.openapi import described
from opwire_service.engine import publishing, sharing

router = APIRouter(prefix="/v1", tags=["published"])


@router.post("/contexts/{context}/publish", **described(Publication, Published, examples=PUBLISH))
async def publish(request: Request, context: str) -> Response:
    """Store tensors of the context on the server's disk, for all of the tenant's contexts."""
    tenancy = tenancy_of(request)
    owner, wanted = tenancy.find(context).context, await read_message(request, Publication)

    def store() -> Published:
        views, spelled = _by_spelling(wanted)
        call = FunctionCall(kwargs=spelled, context=context)
        with (
            as_refusals(),
            tenancy.account.reserving() as reserve,
            Invocation(engine_of(request), tenancy, call, Budget(reserve)) as invocation,
        ):
            views |= invocation.views()
            return publishing.publish(tenancy, owner, Publish(wanted.name, views))

    return respond(request.headers, await in_thread(tenancy, store))


def _by_spelling(wanted: Publication) -> tuple[dict[str, View], dict[str, Any]]:
    """The tensors that are spelled as in a batch, and those that are spelled as in a call."""
    views, spelled = {}, {}
    for key, x in wanted.tensors.items():
        if x.handle is not None:
            spelled[key] = msgspec.to_builtins(x)
        elif x.layout and x.source is not None and x == ToPublish(layout=x.layout, source=x.source):
            views[key] = View(x.layout, x.source)
        else:
            raise InvalidRequestError(f"{key!r} needs a `handle`, or just `layout` and `source`")
    return views, spelled


@router.post("/contexts/{context}/lookup", **described(Lookup, Found))
async def lookup(request: Request, context: str) -> Response:
    """Give the context read-only handles to published tensors."""
    tenancy = tenancy_of(request)
    owner, wanted = tenancy.find(context).context, await read_message(request, Lookup)
    found = await in_thread(tenancy, lambda: publishing.lookup(tenancy, owner, wanted))
    return respond(request.headers, found)


@router.post("/contexts/{context}/share", **described(Share, status=204))
async def share(request: Request, context: str) -> Response:
    """Give other contexts of the tenant a read-only handle to a buffer as it now stands."""
    tenancy = tenancy_of(request)
    owner, wanted = tenancy.find(context).context, await read_message(request, Share)
    await in_thread(tenancy, lambda: sharing.share(tenancy, owner, wanted))
    return Response(status_code=204)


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
