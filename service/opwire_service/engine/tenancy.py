"""What one tenant has on an engine. Tenants share only the allocator's pool and the cores."""

import logging
import threading
from collections import OrderedDict
from typing import NamedTuple
from weakref import WeakValueDictionary

from opwire.wire.errors import ContextLostError, LimitError
from opwire_kernels.device import Device
from opwire_service.engine.context import LOST, Context
from opwire_service.engine.memory.account import Account
from opwire_service.engine.memory.allocator import Allocator
from opwire_service.engine.memory.kept import KeptUploads
from opwire_service.engine.planning.plans import Plans
from opwire_service.engine.scheduling.device_scheduler import DeviceScheduler
from opwire_service.engine.scheduling.scheduler import Scheduler, Traffic
from opwire_service.engine.session import Session
from opwire_service.engine.settings import EngineSettings
from opwire_service.engine.weights import Weights

log = logging.getLogger("opwire")

# The name of whoever holds the server's own token.
OPERATOR = "operator"
_MOST_FAREWELLS = 1024
_REVOKED = "the context is gone: its tenant's token was revoked"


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
        scheduler = DeviceScheduler if device.has_streams else Scheduler
        self.scheduler = scheduler(self.account, traffic, device)
        self.weights = Weights(settings.state_dir / "published" / name, self.account)
        self.kept = KeptUploads(self.account, settings.keep_uploads)
        self.sessions: dict[str, Session] = {}
        # Those of `sessions`, and those that last for one call by name.
        self._contexts: WeakValueDictionary[str, Context] = WeakValueDictionary()
        # Why contexts were closed, where their clients would not know.
        self._farewells: OrderedDict[str, str] = OrderedDict()
        self._revoked = False
        # Requests that are being served on threads: calls by name, publishing and planning.
        self.errands = 0
        self._settings = settings
        self._lock = threading.Lock()
        self.allow(Limits())

    def allow(self, limits: Limits) -> None:
        self.limits, self._revoked = limits, False
        self.account.set_quota(limits.quota)
        self.weights.disk_quota = limits.disk_quota or int(self._settings.disk_quota)

    def new_session(self, context: Context | None = None) -> Session:
        """A session that no lease applies to, on `context` or on a context of its own."""
        if context is None:
            context = Context(self.account, self.scheduler, self.plans, self._settings.lease)
            self._contexts[context.id] = context
            if self._revoked:  # while the request was on its way here
                context.close(_REVOKED)
        return Session(context, self.scheduler, self.kept)

    def contexts(self) -> list[Context]:
        """All that are open, with those of calls by name."""
        return [x for ref in self._contexts.valuerefs() if (x := ref()) and not x.closed]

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
            raise ContextLostError(self._farewells.get(context_id, LOST))
        session.context.renew()
        return session

    def close(self, context_id: str, reason: str = "asked", farewell: str = LOST) -> None:
        """Stop a context's work and free its tensors. The log gets `reason`."""
        session = self.sessions.pop(context_id, None)
        if context := session.context if session else self._contexts.get(context_id):
            if farewell != LOST:
                self._farewells[context_id] = farewell
                if len(self._farewells) > _MOST_FAREWELLS:
                    self._farewells.popitem(last=False)
            context.close(farewell)
            facts = {"tenant": self.name, "context": context.label, "reason": reason}
            log.info("context closed", extra=facts)

    def close_all(self, reason: str) -> None:
        """The tenant's token is revoked. New contexts are closed at once, until `allow`."""
        self._revoked = True
        for context in self.contexts():
            self.close(context.id, reason, _REVOKED)
        self.kept.clear()

    def close_expired(self) -> None:
        self.kept.expire()
        for context_id, session in list(self.sessions.items()):
            if session.context.expired:
                self.close(context_id, "lease ran out")
            elif (owner := session.context.owner) is not None and owner.has_ended:
                self.close(context_id, "client process ended")
