"""`/metrics`, for Prometheus. A scrape reads counters, and never walks the handles."""

from collections.abc import Iterator

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector, CollectorRegistry

from opwire_service.api.gate import engine_of, tenancy_of
from opwire_service.api.loop import in_thread
from opwire_service.api.openapi import described
from opwire_service.api.overview import operator_rows, tenant_row
from opwire_service.engine.engine import Engine
from opwire_service.engine.tenancy import OPERATOR, Tenancy

router = APIRouter(tags=["health"])

# By the field of a tenant's row in the overview.
_TENANT_GAUGES = {
    "allocated_bytes": "Tensors and workspace.",
    "overhead_bytes": "Plans, queued batches, kept replies and bookkeeping.",
    "peak_bytes": "The most that has been allocated at once.",
    "limit_bytes": "The quota, or the server's limit if that is less.",
    "contexts": "Open contexts.",
    "queued_batches": "Batches that have not finished.",
    "queued_bytes": "The part of the overhead that is queued batches.",
}
# By the field of the server's status.
_SERVER_GAUGES = {
    "allocated_bytes": "Tensors and workspace of all tenants.",
    "peak_bytes": "The most that has been allocated at once.",
    "reserved_bytes": "Allocated memory, and freed blocks that are cached.",
    "limit_bytes": "The memory limit.",
}


class EngineCollector(Collector):
    """The figures that `viewer` may see, as they stand at the scrape."""

    def __init__(self, engine: Engine, viewer: Tenancy) -> None:
        self._engine = engine
        self._viewer = viewer

    def collect(self) -> Iterator[Metric]:
        status, seen = self._engine.status(self._viewer), self._engine.visible_to(self._viewer)
        facts = {name: getattr(status, name) for name in ("version", "device", "instruction_set")}
        yield InfoMetricFamily("opwire_build", "What the server runs.", facts)
        yield from _tenant_metrics(seen)
        yield from _operator_metrics(seen)
        if self._viewer.name == OPERATOR:
            for name, text in _SERVER_GAUGES.items():
                yield GaugeMetricFamily(f"opwire_server_{name}", text, getattr(status, name))
            yield from ProcessCollector(registry=None).collect()


def _tenant_metrics(tenancies: list[Tenancy]) -> Iterator[Metric]:
    rows = [tenant_row(tenancy) for tenancy in tenancies]
    for name, text in _TENANT_GAUGES.items():
        gauge = GaugeMetricFamily(f"opwire_{name}", text, labels=["tenant"])
        for row in rows:
            gauge.add_metric([row.name], getattr(row, name))
        yield gauge
    handles = GaugeMetricFamily("opwire_handles", "Buffers and downloads.", labels=["tenant"])
    for tenancy in tenancies:
        sessions = list(tenancy.sessions.values())
        handles.add_metric([tenancy.name], sum(len(x.context.registry) for x in sessions))
    yield handles


def _operator_metrics(tenancies: list[Tenancy]) -> Iterator[Metric]:
    labels = ["tenant", "op"]
    calls = CounterMetricFamily("opwire_operator_calls", "Calls of a primitive.", labels=labels)
    seconds = CounterMetricFamily("opwire_operator_seconds", "Time in a primitive.", labels=labels)
    for tenancy in tenancies:
        for row in operator_rows([tenancy]):
            calls.add_metric([tenancy.name, row.name], row.calls)
            seconds.add_metric([tenancy.name, row.name], row.seconds)
    yield from (calls, seconds)


@router.get("/metrics", response_class=PlainTextResponse, **described())
async def metrics(request: Request) -> Response:
    """Prometheus metrics: every tenant's for the operator, and its own for a tenant."""
    viewer, registry = tenancy_of(request), CollectorRegistry()
    registry.register(EngineCollector(engine_of(request), viewer))
    encode, media_type = choose_encoder(request.headers.get("accept", ""))
    return Response(await in_thread(viewer, lambda: encode(registry)), media_type=media_type)
