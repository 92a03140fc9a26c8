"""`/v1/overview`: who holds what, and what is running. The status page shows it."""

import asyncio
import secrets
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Literal

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from opwire.wire.listing import ContextRow
from opwire.wire.messages import Status
from opwire_service.api import pool
from opwire_service.api.codec import respond
from opwire_service.api.context_list import context_row, visible_contexts
from opwire_service.api.gate import engine_of, tenancy_of
from opwire_service.api.openapi import described
from opwire_service.engine.memory.census import Census
from opwire_service.engine.scheduling.jobs import Running
from opwire_service.engine.tenancy import Tenancy

router = APIRouter(tags=["health"])

_MOST_CONTEXTS = 100
_MOST_TENSORS = 20
_RUN = secrets.token_hex(4)


class TenantRow(Struct):
    name: str
    allocated_bytes: int
    overhead_bytes: int
    peak_bytes: int
    limit_bytes: int
    contexts: int
    queued_batches: int
    queued_bytes: int


class RunningRow(Struct):
    """An operator that is running now. `context` is a label."""

    tenant: str
    context: str
    name: str
    seconds: float


class TensorRow(Struct):
    """An uploaded tensor is a row of bytes: only its client knows its dtype and shape."""

    tenant: str
    context: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    published: bool


class OperatorRow(Struct):
    """Totals since the server started. `seconds` includes those of calls that are running."""

    name: str
    calls: int
    seconds: float


class Overview(Struct):
    """Each list has its largest first. A tenant sees only its own share.

    `run` is different after each start of the server.
    """

    status: Status
    state: Literal["serving", "drained", "stopping"]
    run: str
    tenants: list[TenantRow]
    contexts: list[ContextRow]
    running: list[RunningRow]
    tensors: list[TensorRow]
    operators: list[OperatorRow]


@router.get("/v1/overview", **described(answer=Overview))
async def overview(request: Request) -> Response:
    """Memory by tenant, the largest contexts and tensors, and what runs and has run."""
    engine, viewer, state = engine_of(request), tenancy_of(request), request.app.state
    seen, census = engine.visible_to(viewer), Census(_MOST_TENSORS)
    # One count at a time for each viewer, or many at once would add up to a long pause.
    async with state.census_turns[viewer.name]:
        for tenancy, context in visible_contexts(request):
            for _ in census.count(tenancy.name, context):
                await asyncio.sleep(0)
    contexts, suffix = [], pool.id_suffix(request)
    for tenancy, context in visible_contexts(request):
        contexts.append(row := context_row(tenancy, context, suffix))
        row.allocated_bytes = census.allocated.get(context, row.allocated_bytes)
    running = [
        RunningRow(row.tenant, row.label, x.name, x.seconds)
        for row in contexts
        for x in row.running
    ]
    operators = operator_rows(seen, _running_in(seen))
    answer = Overview(
        engine.status(viewer),
        "stopping" if state.stopping else "drained" if state.drained else "serving",
        _RUN,
        sorted(map(tenant_row, seen), key=lambda row: -row.allocated_bytes),
        sorted(contexts, key=lambda row: -row.allocated_bytes)[:_MOST_CONTEXTS],
        sorted(running, key=lambda row: -row.seconds),
        [
            TensorRow(
                x.tenant, x.context, x.layout.dtype.name, x.layout.shape, x.nbytes, x.published
            )
            for x in census.largest
        ],
        operators,
    )
    response = respond(request.headers, answer)
    response.headers["cache-control"] = "no-store"
    return response


def _running_in(tenancies: list[Tenancy]) -> list[Running]:
    """With those of closed contexts, whose time would otherwise go and come back all at once."""
    jobs = [job for tenancy in tenancies for job in list(tenancy.scheduler.unfinished)]
    return [running for job in jobs if (running := job.running)]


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


def operator_rows(tenancies: list[Tenancy], running: Iterable[Running] = ()) -> list[OperatorRow]:
    calls: Counter[str] = Counter()
    seconds: defaultdict[str, float] = defaultdict(float)
    for tenancy in tenancies:
        for name, usage in tenancy.plans.usage.copy().items():
            count, duration = usage.totals()
            calls[name] += count
            seconds[name] += duration
    for operator in running:
        seconds[operator.name] += operator.seconds
    rows = [OperatorRow(name, calls[name], x) for name, x in seconds.items() if x or calls[name]]
    return sorted(rows, key=lambda row: -row.seconds)
