"""What one tenant has on an engine. Tenants share only the allocator's pool and the cores."""

import logging
import threading
from typing import NamedTuple

from opwire.wire.errors import ContextLostError, LimitError
from opwire_kernels.devices import Device
from opwire_service.engine.account import Account
from opwire_service.engine.allocator import Allocator
from opwire_service.engine.context import LOST, Context
from opwire_service.engine.lane_scheduler import LaneScheduler
from opwire_service.engine.plans import Plans
from opwire_service.engine.scheduler import Scheduler, Traffic
from opwire_service.engine.session import Session
from opwire_service.engine.settings import EngineSettings
from opwire_service.engine.weights import Weights

log = logging.getLogger("opwire")

# The name of whoever holds the server's own token.
OPERATOR = "operator"


class Limits(NamedTuple):
    """A tenant's allowance. None leaves only the server's own limit."""

    quota: int | None = None
    disk_quota: int | None = None
    contexts: int = 256


class Tenancy:
    def __init__(
        self,
        name: str,
        settings: EngineSettings,
        device: Device,
        pool: Allocator,
        traffic: Traffic,
    ) -> None:
        self.name = name
        self.account = Account(pool)
        self.plans = Plans(device, self.account, settings.work_limit)
        self.scheduler = (
            LaneScheduler(self.account, traffic, device)
            if device.has_lanes
            else Scheduler(self.account, traffic)
        )
        self.weights = Weights(settings.state_dir / "published" / name, self.account)
        self.sessions: dict[str, Session] = {}
        # Requests that are being served on threads: calls by name, publishing and planning.
        self.errands = 0
        self._settings = settings
        self._lock = threading.Lock()
        self.allow(Limits())

    def allow(self, limits: Limits) -> None:
        self.limits = limits
        self.account.set_quota(limits.quota)
        self.weights.disk_quota = limits.disk_quota or int(self._settings.disk_quota)

    def new_session(self, context: Context | None = None) -> Session:
        """A session that no lease applies to, on `context` or on a context of its own."""
        context = context or Context(self.account, self.scheduler, self.plans, self._settings.lease)
        return Session(context, self.scheduler)

    def open(self, lease: float | None = None, id_suffix: str = "") -> Session:
        """A session that the tenant reaches by its context's id, until its lease runs out."""
        longest = max(self._settings.max_lease, self._settings.lease)
        if lease is not None and lease > longest:
            raise LimitError(f"lease is {lease:g} seconds; the server allows at most {longest:g}")
        with self._lock:
            if len(self.sessions) >= self.limits.contexts:
                raise LimitError(f"{self.limits.contexts} contexts are open already; close one")
            session = self.new_session()
            session.context.id += id_suffix
            session.context.lease = lease or session.context.lease
            self.sessions[session.context.id] = session
        log.info("context opened", extra={"tenant": self.name, "context": session.context.label})
        return session

    def find(self, context_id: str) -> Session:
        session = self.sessions.get(context_id)
        if session is None:
            raise ContextLostError(LOST)
        session.context.renew()
        return session

    def close(self, context_id: str, reason: str = "asked") -> None:
        if session := self.sessions.pop(context_id, None):
            session.context.close()
            facts = {"tenant": self.name, "context": session.context.label, "reason": reason}
            log.info("context closed", extra=facts)

    def close_all(self, reason: str) -> None:
        for context_id in list(self.sessions):
            self.close(context_id, reason)

    def close_expired(self) -> None:
        for context_id, session in list(self.sessions.items()):
            if session.context.expired:
                self.close(context_id, "lease ran out")
