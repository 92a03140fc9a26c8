"""`/v1/overview`: who holds what, and what is running. The status page shows it."""

import asyncio
import time
from collections import Counter, defaultdict

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from opwire.wire.messages import Status
from opwire_service.api.codec import respond
from opwire_service.api.gate import engine_of, tenancy_of
from opwire_service.api.openapi import described
from opwire_service.engine.census import Census
from opwire_service.engine.context import Context
from opwire_service.engine.tenancy import Tenancy

router = APIRouter(tags=["health"])

_MOST_CONTEXTS = 100
_MOST_TENSORS = 20


class TenantRow(Struct):
    name: str
    allocated_bytes: int
    overhead_bytes: int
    peak_bytes: int
    limit_bytes: int
    contexts: int
    queued_batches: int
    queued_bytes: int


class ContextRow(Struct):
    """`label` is the start of the context's id, as in the log."""

    tenant: str
    label: str
    allocated_bytes: int
    buffers: int
    queued_batches: int
    silent_seconds: float
    lease: float


class TensorRow(Struct):
    """An uploaded tensor is a row of bytes: only its client knows its dtype and shape."""

    tenant: str
    context: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    published: bool


class OperatorRow(Struct):
    """Totals since the server started."""

    name: str
    calls: int
    seconds: float


class Overview(Struct):
    """Each list has its largest first. A tenant sees only its own share."""

    status: Status
    tenants: list[TenantRow]
    contexts: list[ContextRow]
    tensors: list[TensorRow]
    operators: list[OperatorRow]


@router.get("/v1/overview", **described(answer=Overview))
async def overview(request: Request) -> Response:
    """Memory by tenant, the largest contexts and tensors, the queues and the operators' totals."""
    engine, viewer = engine_of(request), tenancy_of(request)
    seen, census = engine.visible_to(viewer), Census(_MOST_TENSORS)
    contexts = [(x.name, session.context) for x in seen for session in list(x.sessions.values())]
    # One count at a time for each viewer, or many at once would add up to a long pause.
    async with request.app.state.census_turns[viewer.name]:
        for tenant, context in contexts:
            for _ in census.count(tenant, context):
                await asyncio.sleep(0)
    contexts.sort(key=lambda pair: -census.allocated[pair[1]])
    answer = Overview(
        engine.status(viewer),
        sorted(map(tenant_row, seen), key=lambda row: -row.allocated_bytes),
        [_context_row(name, x, census.allocated[x]) for name, x in contexts[:_MOST_CONTEXTS]],
        [
            TensorRow(
                x.tenant, x.context, x.layout.dtype.name, x.layout.shape, x.nbytes, x.published
            )
            for x in census.largest
        ],
        operator_rows(seen),
    )
    response = respond(request.headers, answer)
    response.headers["cache-control"] = "no-store"
    return response


def tenant_row(tenancy: Tenancy) -> TenantRow:
    account = tenancy.account
    return TenantRow(
        name=tenancy.name,
        allocated_bytes=account.allocated,
        overhead_bytes=account.overhead,
        peak_bytes=account.peak,
        limit_bytes=account.limit,
        contexts=len(tenancy.sessions),
        queued_batches=len(tenancy.scheduler.unfinished),
        queued_bytes=account.queued,
    )


def operator_rows(tenancies: list[Tenancy]) -> list[OperatorRow]:
    calls: Counter[str] = Counter()
    seconds: defaultdict[str, float] = defaultdict(float)
    for tenancy in tenancies:
        for name, usage in tenancy.plans.usage.copy().items():
            calls[name] += usage.calls
            seconds[name] += usage.seconds
    rows = [OperatorRow(name, count, seconds[name]) for name, count in calls.items() if count]
    return sorted(rows, key=lambda row: -row.seconds)


def _context_row(tenant: str, context: Context, allocated: int) -> ContextRow:
    return ContextRow(
        tenant=tenant,
        label=context.label,
        allocated_bytes=allocated,
        buffers=len(context.registry.buffers),
        queued_batches=context.queued_batches,
        silent_seconds=round(time.monotonic() - context.last_seen, 3),
        lease=context.lease,
    )
