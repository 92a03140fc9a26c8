"""The engine: a device and its memory, and the tenants that share them."""

import threading
import time
from importlib.metadata import version

from opwire.prims.core import PRIMITIVES
from opwire.wire.messages import PROTOCOL_VERSION, ContextInfo, Status
from opwire_kernels.devices import open_device
from opwire_kernels.table import is_served
from opwire_service.engine.context import Context
from opwire_service.engine.memory.allocator import Allocator
from opwire_service.engine.memory.heap import trim_heap
from opwire_service.engine.scheduling.scheduler import Traffic
from opwire_service.engine.settings import EngineSettings
from opwire_service.engine.tenancy import OPERATOR, Tenancy

_TICK_SECONDS = 0.25
_QUIET_SECONDS = 2.0
_IDLE_SECONDS_BEFORE_TRIM = 5


class Engine:
    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings
        self.device = open_device(settings.device)
        memory = self.device.memory
        self.allocator = Allocator(memory, int(settings.memory_limit or memory.default_limit()))
        self.tenancies: dict[str, Tenancy] = {}
        self.traffic = Traffic()
        self._lock = threading.Lock()
        self._version = version("opwire")
        self._started = self._busy_at = time.monotonic()
        self._stopped = threading.Event()
        self._housekeeper = threading.Thread(
            target=self._keep_house, name="opwire-housekeeping", daemon=True
        )
        self._housekeeper.start()

    def tenancy(self, name: str = OPERATOR) -> Tenancy:
        with self._lock:
            if name not in self.tenancies:
                parts = (self.settings, self.device, self.allocator, self.traffic)
                self.tenancies = {**self.tenancies, name: Tenancy(name, *parts)}
            return self.tenancies[name]

    def visible_to(self, viewer: Tenancy) -> list[Tenancy]:
        return list(self.tenancies.values()) if viewer.name == OPERATOR else [viewer]

    @property
    def is_busy(self) -> bool:
        return any(x.scheduler.unfinished or x.errands for x in self.tenancies.values())

    @property
    def is_quiet(self) -> bool:
        """Whether no work is queued, and no client has been heard from for a moment."""
        if self.is_busy:
            self._busy_at = time.monotonic()
        sessions = [
            x for tenancy in self.tenancies.values() for x in list(tenancy.sessions.values())
        ]
        heard = [max(session.context.last_seen, self._busy_at) for session in sessions]
        return not self.is_busy and all(time.monotonic() - at > _QUIET_SECONDS for at in heard)

    def describe(self, context: Context) -> ContextInfo:
        offered = set(PRIMITIVES.values()) - self.device.prefers_composite
        primitives = frozenset(x.name for x in offered if is_served(x))
        return ContextInfo(
            context.id, PROTOCOL_VERSION, self.device.name, context.lease, primitives
        )

    def status(self, viewer: Tenancy) -> Status:
        """The whole server's figures for its operator, and a tenant's own for the tenant."""
        seen, whole = self.visible_to(viewer), viewer.name == OPERATOR
        memory = self.allocator if whole else viewer.account
        cached = self.allocator.cached + self.allocator.derived + self.allocator.kept
        return Status(
            version=self._version,
            protocol=PROTOCOL_VERSION,
            tenant=viewer.name,
            device=self.device.name,
            instruction_set=self.device.instruction_set,
            threads=self.device.threads,
            contexts=sum(len(tenancy.sessions) for tenancy in seen),
            queued_batches=sum(len(tenancy.scheduler.unfinished) for tenancy in seen),
            allocated_bytes=memory.allocated,
            peak_bytes=memory.peak,
            reserved_bytes=memory.allocated + (cached if whole else 0),
            limit_bytes=memory.limit,
            uptime_seconds=round(time.monotonic() - self._started, 3),
        )

    def shut_down(self) -> None:
        self._stopped.set()
        self._housekeeper.join()
        for tenancy in self.tenancies.values():
            tenancy.scheduler.stop()
        for tenancy in self.tenancies.values():
            tenancy.scheduler.join()

    def _keep_house(self) -> None:
        allocations, idle_since = 0, float("inf")
        while not self._stopped.wait(_TICK_SECONDS):
            for tenancy in self.tenancies.values():
                tenancy.close_expired()
                tenancy.scheduler.replace_stuck_workers()
            if allocations != self.allocator.allocations or self.is_busy:
                allocations, idle_since = self.allocator.allocations, time.monotonic()
            elif (
                self.allocator.cached and time.monotonic() - idle_since > _IDLE_SECONDS_BEFORE_TRIM
            ):
                self._give_memory_back()

    def _give_memory_back(self) -> None:
        with self.allocator.lock:
            self.allocator.trim()
        trim_heap()
