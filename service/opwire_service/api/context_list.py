"""The routes that list contexts and close them. The operator reaches all, and a tenant its own."""

import time
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response

from opwire.wire.errors import InvalidRequestError, NotFoundError
from opwire.wire.listing import LABEL_LENGTH, ContextList, ContextRow, RunningOperator
from opwire_service.api import pool
from opwire_service.api.codec import respond
from opwire_service.api.gate import engine_of, tenancy_of
from opwire_service.api.openapi import described
from opwire_service.engine.context import Context
from opwire_service.engine.tenancy import OPERATOR, Tenancy

router = APIRouter(prefix="/v1/contexts", tags=["contexts"])

IdOrLabel = Annotated[str, Path(description="Its id, or the label that the list gives it.")]


@router.get("", **described(answer=ContextList))
async def list_contexts(request: Request) -> Response:
    """The open contexts, with their tenant, memory and running operators."""
    suffix = pool.id_suffix(request)
    rows = [context_row(tenancy, context, suffix) for tenancy, context in visible_contexts(request)]
    rows.sort(key=lambda row: -row.allocated_bytes)
    response = respond(request.headers, ContextList(rows))
    response.headers["cache-control"] = "no-store"
    return response


@router.delete("/{context}", **described(status=204))
async def close_context(request: Request, context: IdOrLabel) -> Response:
    """Close a context, stopping its work and freeing its tensors."""
    label = context.partition(".")[0]
    if len(label) > LABEL_LENGTH:
        tenancy_of(request).close(context)
    else:
        _close_by_label(request, label)
    return Response(status_code=204)


def visible_contexts(request: Request) -> list[tuple[Tenancy, Context]]:
    seen = engine_of(request).visible_to(tenancy_of(request))
    return [(tenancy, context) for tenancy in seen for context in tenancy.contexts()]


def context_row(tenancy: Tenancy, context: Context, suffix: str) -> ContextRow:
    """With `suffix`, a pool's proxy takes a request to close it to this node."""
    return ContextRow(
        tenant=tenancy.name,
        label=context.label + suffix,
        allocated_bytes=context.registry.tally.allocated,
        buffers=len(context.registry.buffers),
        queued_batches=context.queued_batches,
        silent_seconds=round(time.monotonic() - context.last_seen, 3),
        lease=context.lease,
        one_call=context.id not in tenancy.sessions,
        running=[RunningOperator(x.name, round(x.seconds, 3)) for x in context.running()],
    )


def _close_by_label(request: Request, label: str) -> None:
    found = [pair for pair in visible_contexts(request) if pair[1].label == label]
    if not found:
        raise NotFoundError(f"no open context that this token reaches has the label {label!r}")
    if len(found) > 1:
        raise InvalidRequestError(f"{len(found)} contexts have the label {label!r}; none is closed")
    ((tenancy, context),) = found
    by_operator = tenancy_of(request).name == OPERATOR
    closer = "the server's operator" if by_operator else "someone with its tenant's token"
    reason = "closed by the operator" if by_operator else "closed by its tenant"
    tenancy.close(context.id, reason, f"the context is gone: {closer} closed it")
