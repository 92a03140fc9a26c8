"""The transport to an engine in the client's own process."""

import atexit
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import msgspec

from opwire.runtime.transport import Landing, Ledger, Ticket
from opwire.wire.messages import (
    Batch,
    Found,
    Lookup,
    MemoryStats,
    Publish,
    Published,
    Reply,
    Share,
    Status,
)
from opwire_service.engine import publishing, sharing
from opwire_service.engine.context import Context
from opwire_service.engine.engine import Engine
from opwire_service.engine.settings import EngineSettings
from opwire_service.engine.tenancy import Tenancy
from opwire_service.interrupts import DeferredInterrupts

_decode_batch = msgspec.msgpack.Decoder(Batch).decode


class EmbeddedTransport:
    """Hands the engine the same encoded batches that a socket would carry."""

    address = "embedded"

    def __init__(self, engine: Engine, tenancy: Tenancy, shared: Context | None = None) -> None:
        """Work in a context of its own, or in `shared`, which it then leaves open."""
        self.ledger = Ledger()
        self._engine = engine
        self._tenancy = tenancy
        self._session = tenancy.new_session(shared)
        self._owns_context = shared is None
        self._arrived = threading.Condition()
        self._registry = self._session.context.registry
        self.info = engine.describe(self._session.context)

    def send(self, ticket: Ticket) -> None:
        # Earlier ones too: Ctrl-C may have come between a batch's numbering and its sending.
        with DeferredInterrupts():
            for unsent in self.ledger.unsent():
                self._session.submit(_decode_batch(unsent.encoded), len(unsent.encoded))
                if isinstance(reply := self._session.watch(unsent.number, self._deliver), Reply):
                    self.ledger.deliver(reply)
                self.ledger.sent = unsent.number + 1

    def receive(self, ticket: Ticket, timeout: float) -> None:
        self._session.context.renew()  # a shared one has a lease, and its owner is waiting
        with self._arrived:
            most_wait = min(timeout, self.info.lease / 4)
            self._arrived.wait_for(lambda: ticket.reply is not None, most_wait)

    def upload(self, handle: int, size: int, pieces: Callable[[int], Iterable[memoryview]]) -> None:
        filling = self._registry.upload(handle)
        for piece in pieces(0):
            filling.write(filling.state.received, piece)

    def download(self, handle: int, size: int) -> AbstractContextManager[Callable[[Landing], None]]:
        def fill(landing: Landing) -> None:
            for piece in self._registry.download(handle).pieces(0):
                landing.write(piece)

        return nullcontext(fill)

    def is_near(self) -> bool:
        return True

    def memory_stats(self) -> MemoryStats:
        return self._session.context.memory_stats()

    def reset_peak(self) -> None:
        self._session.context.reset_peak()

    def status(self) -> Status:
        return self._engine.status(self._tenancy)

    def publish(self, request: Publish) -> None:
        publishing.publish(self._tenancy, self._session.context, request)

    def lookup(self, request: Lookup) -> Found:
        return publishing.lookup(self._tenancy, self._session.context, request)

    def share(self, request: Share) -> None:
        sharing.share(self._tenancy, self._session.context, request)

    def list_published(self) -> list[Published]:
        return self._tenancy.weights.names()

    def unpublish(self, name: str) -> None:
        self._tenancy.weights.delete(name)

    def close(self) -> None:
        self._session.close()
        if self._owns_context:
            self._session.context.close()

    def _deliver(self, reply: Reply) -> None:
        with self._arrived:
            self.ledger.deliver(reply)
            self._arrived.notify_all()


@cache
def _engine(settings: str, process: int) -> Engine:
    """One engine for each choice of settings. A forked child lacks its parent's workers."""
    engine = Engine(EngineSettings.model_validate_json(settings))
    atexit.register(lambda: engine.shut_down() if os.getpid() == process else None)
    return engine


def open_transport(**settings: object) -> EmbeddedTransport:
    chosen = EngineSettings(**settings)  # type: ignore[arg-type]
    engine = _engine(chosen.model_dump_json(), os.getpid())
    return EmbeddedTransport(engine, engine.tenancy())
