"""The engine: a device, its memory and workers, and the contexts that share them."""

import threading
import time
from importlib.metadata import version

from opwire.prims.core import PRIMITIVES
from opwire.wire.errors import ContextLostError
from opwire.wire.messages import PROTOCOL_VERSION, ContextInfo, Status
from opwire_kernels.devices import open_device
from opwire_kernels.host import usable_cpus
from opwire_service.engine.allocator import Allocator
from opwire_service.engine.context import LOST, Context
from opwire_service.engine.plans import Plans
from opwire_service.engine.scheduler import Scheduler
from opwire_service.engine.session import Session
from opwire_service.engine.settings import EngineSettings

_IDLE_SECONDS_BEFORE_TRIM = 10


class Engine:
    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings
        self.device = open_device(settings.device)
        self.plans = Plans(self.device)
        self.allocator = Allocator(int(settings.memory_limit))
        # One to spare, so that small calls get through while large ones fill the cores.
        self.scheduler = Scheduler(self.allocator, workers=usable_cpus() + 1)
        self._sessions: dict[str, Session] = {}
        self._version = version("opwire")
        self._started = time.monotonic()
        self._stopped = threading.Event()
        threading.Thread(target=self._keep_house, name="opwire-housekeeping", daemon=True).start()

    def new_session(self, context: Context | None = None) -> Session:
        """A session that no lease applies to, on `context` or on a context of its own."""
        return Session(context or Context(self.allocator, self.scheduler), self.scheduler)

    def open(self) -> Session:
        """A session that clients reach by its context's id, until its lease runs out."""
        session = self.new_session()
        self._sessions[session.context.id] = session
        return session

    def find(self, context_id: str) -> Session:
        session = self._sessions.get(context_id)
        if session is None:
            raise ContextLostError(LOST)
        session.context.last_seen = time.monotonic()
        return session

    def close(self, context_id: str) -> None:
        if session := self._sessions.pop(context_id, None):
            session.context.close()

    def describe(self, context: Context) -> ContextInfo:
        lease = self.settings.lease
        return ContextInfo(
            context.id, PROTOCOL_VERSION, self.device.name, lease, frozenset(PRIMITIVES)
        )

    def status(self) -> Status:
        return Status(
            version=self._version,
            protocol=PROTOCOL_VERSION,
            device=self.device.name,
            instruction_set=self.device.instruction_set,
            threads=self.device.threads,
            contexts=len(self._sessions),
            queued_batches=len(self.scheduler.unfinished),
            allocated_bytes=self.allocator.allocated,
            peak_bytes=self.allocator.peak,
            reserved_bytes=self.allocator.allocated + self.allocator.cached,
            limit_bytes=self.allocator.limit,
            uptime_seconds=round(time.monotonic() - self._started, 3),
        )

    def shut_down(self) -> None:
        self._stopped.set()
        self.scheduler.close()

    def _keep_house(self) -> None:
        allocations, busy_at = 0, time.monotonic()
        while not self._stopped.wait(min(1.0, self.settings.lease / 4)):
            now = time.monotonic()
            for context_id, session in list(self._sessions.items()):
                if now - session.context.last_seen > self.settings.lease:
                    self.close(context_id)
            if allocations != self.allocator.allocations:
                allocations, busy_at = self.allocator.allocations, now
            elif now - busy_at > _IDLE_SECONDS_BEFORE_TRIM:
                self.allocator.trim()
