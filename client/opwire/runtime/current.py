"""Opening contexts, and which one new tensors go to."""

import importlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from opwire.runtime.awaiting import awaited
from opwire.runtime.context import Context
from opwire.runtime.transport import Transport
from opwire.wire.errors import ServerUnreachableError

EMBEDDED = "embedded"


class _Choice(threading.local):
    context: Context | None = None


class _Process:
    """The latest context, which serves the threads that have opened none."""

    context: Context | None = None
    lock = threading.RLock()


_thread = _Choice()


def connect(
    url: str | None = None,
    token: str | None = None,
    *,
    transport: Literal["auto", "websocket", "rest"] = "auto",
    lease: float | None = None,
    ca: str | os.PathLike[str] | None = None,
    shared_memory: bool | None = None,
    **engine_settings: object,
) -> Context:
    """Open a context and make it current.

    `url` defaults to OPWIRE_URL, or else to "embedded": an engine inside this process, for which
    `device` and `memory_limit` may be given. `token` defaults to OPWIRE_TOKEN, or else to the
    token of this user's own server on this machine. `transport` "auto" uses a WebSocket, and
    REST where that is blocked. `lease` asks for the tensors to outlast that many seconds of
    silence. `ca`, or else OPWIRE_CA, is a PEM file of the authorities to trust for HTTPS.
    `shared_memory` False, or else OPWIRE_SHARED_MEMORY=0, keeps large tensors on the network
    even where the server is this user's own on this machine.
    If `url` lists several servers, separated by commas, the one with the fewest contexts is used.
    """
    if lease is not None and not lease >= 1:
        raise ValueError(f"opwire.connect: lease is {lease}; expected 1 second or more")
    url = url or os.environ.get("OPWIRE_URL") or EMBEDDED
    if url == EMBEDDED:
        context = Context(_embedded_transport(engine_settings))
    elif engine_settings:
        raise TypeError(
            f"opwire.connect: got {', '.join(engine_settings)} with a server's address; "
            "a server takes its settings from `opwire serve`"
        )
    elif "," in url:
        from opwire.runtime.network.nodes import open_on_lightest  # noqa: PLC0415

        context = Context(open_on_lightest(url, token, transport, lease, ca, shared_memory))
    else:
        from opwire.runtime.network.remote import RemoteTransport  # noqa: PLC0415  (httpx loads slowly)

        context = Context(RemoteTransport(url, token, transport, lease, ca, shared_memory))
    with _Process.lock:
        previous = context.previous = _chosen()
        if previous is not None and not previous.entered:
            previous.previous = None  # or connecting again and again would keep them all
        _thread.context = _Process.context = context
    return context


def current_context() -> Context:
    """The context that this thread opened last, else the process's, else a new default one."""
    context = _thread.context
    if context is not None and context.batcher.closed is None:
        return context
    with _Process.lock:
        if chosen := _chosen():
            return chosen
        # The default belongs to the process, not to the thread that happened to need it first.
        context, _thread.context = connect(), None
        return context


@contextmanager
def using(context: Context) -> Iterator[None]:
    """Make `context` current in this thread for a while."""
    outer, _thread.context = _thread.context, context
    try:
        yield
    finally:
        _thread.context = outer


def synchronize() -> None:
    """Wait for all queued work of the current context, and raise the first error among it."""
    current_context().synchronize()


async def synchronize_async() -> None:
    """`synchronize`, for an asyncio program."""
    context = current_context()
    await awaited(context, context.synchronize)


def memory_stats() -> dict[str, int]:
    """The current context's `allocated_bytes` and `buffers`, and its tenant's figures."""
    return current_context().memory_stats()


def _chosen() -> Context | None:
    for latest in (_thread.context, _Process.context):
        context = latest
        while context is not None and context.closed:
            context = context.previous
        if context is not None:
            return context
    return None


def _embedded_transport(settings: dict[str, object]) -> Transport:
    try:
        embedded = importlib.import_module("opwire_service.embedded")
    except ModuleNotFoundError as error:
        if error.name != "opwire_service":
            raise
        raise ServerUnreachableError(
            "no server is named, and opwire-client has no engine of its own; call "
            'opwire.connect("http://HOST:8470", token=...) or set OPWIRE_URL and OPWIRE_TOKEN'
        ) from None
    transport: Transport = embedded.open_transport(**settings)
    return transport


def _reset_lock() -> None:
    _Process.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)
