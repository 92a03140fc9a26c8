"""Opening contexts, and which one new tensors go to.

The context that `connect` opens is device 0. Its other devices are contexts too, which are opened
with the same arguments when they are first used.
"""

import importlib
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar, Literal

from opwire.runtime.awaiting import awaited
from opwire.runtime.context import Context
from opwire.runtime.devices import device_count, has_device, place_of
from opwire.runtime.transport import Transport
from opwire.wire.errors import ServerUnreachableError

EMBEDDED = "embedded"


class _Choice(threading.local):
    context: Context | None = None
    device = 0


class _Process:
    """The latest context, which serves the threads that have opened none."""

    context: Context | None = None
    # Those of the default context, which a rank that never uses device 0 does not open.
    other_devices: ClassVar[dict[int, Context]] = {}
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
    If `url` lists several servers, separated by commas, the one with the fewest contexts is used,
    unless there are several devices: those take the servers in turn.
    """
    if lease is not None and not lease >= 1:
        raise ValueError(f"opwire.connect: lease is {lease}; expected 1 second or more")
    opener = _opener(url, token, transport, lease, ca, shared_memory, engine_settings)
    context = Context(opener(0))
    context.open_device = opener
    with _Process.lock:
        previous = context.previous = _chosen()
        if previous is not None and not previous.entered:
            previous.previous = None  # or connecting again and again would keep them all
        _thread.context = _Process.context = context
    return context


def current_context() -> Context:
    """That of this thread's current device."""
    return device_context(_thread.device)


def device_context(index: int) -> Context:
    """Device 0 is the context that this thread opened last, else the process's, else a new one."""
    first = _thread.context or _Process.context
    if first is not None and first.batcher.closed is None:
        context = first.other_devices.get(index) if index else first
        if context is not None and context.batcher.closed is None:
            return context
    with _Process.lock:
        first = _chosen()
        if index:
            return _other_device(first, index)
        if first is None:
            # The default belongs to the process, not to the thread that happened to need it first.
            first, _thread.context = connect(), None
            first.other_devices = _Process.other_devices
        return first


def open_contexts() -> list[Context]:
    """Those of the devices that have been used."""
    first = _chosen()
    others = _Process.other_devices if first is None else first.other_devices
    return [x for x in (first, *others.values()) if x is not None and not x.closed]


def current_device() -> int:
    return _thread.device


def set_device(index: int) -> None:
    """Choose this thread's current device. Every thread starts on device 0."""
    _require_device(index)
    _thread.device = index


@contextmanager
def on_device(index: int) -> Iterator[None]:
    """Make a device that is known to exist current in this thread for a while."""
    outer, _thread.device = _thread.device, index
    try:
        yield
    finally:
        _thread.device = outer


@contextmanager
def using(context: Context) -> Iterator[None]:
    """Make `context` current in this thread for a while."""
    outer = _thread.context
    _thread.context = outer if context.index else context
    try:
        with on_device(context.index):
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


def _require_device(index: int) -> None:
    if index and not has_device(index):
        raise ValueError(
            f"device {index} does not exist; expected 0 to {device_count() - 1}, "
            "or a larger OPWIRE_DEVICES"
        )


def _other_device(first: Context | None, index: int) -> Context:
    others = _Process.other_devices if first is None else first.other_devices
    if (context := others.get(index)) is None or context.closed:
        _require_device(index)
        opener = (first and first.open_device) or _opener()
        context = Context(opener(index))
        context.index = index
        others[index] = context
    return context


def _opener(
    url: str | None = None,
    token: str | None = None,
    route: str = "auto",
    lease: float | None = None,
    ca: str | os.PathLike[str] | None = None,
    shared_memory: bool | None = None,
    engine_settings: dict[str, object] | None = None,
) -> Callable[[int], Transport]:
    """A function from a device's number to a new transport for it."""
    address = url or os.environ.get("OPWIRE_URL") or EMBEDDED
    if address == EMBEDDED:
        return lambda _: _embedded_transport(engine_settings or {})
    if engine_settings:
        raise TypeError(
            f"opwire.connect: got {', '.join(engine_settings)} with a server's address; "
            "a server takes its settings from `opwire serve`"
        )
    # Not before now, since httpx loads slowly.
    from opwire.runtime.network import nodes, remote  # noqa: PLC0415

    options = (address, token, route, lease, ca, shared_memory)
    if "," in address:
        return lambda index: nodes.open_on_a_node(*options, place_of(index))
    return lambda _: remote.RemoteTransport(*options)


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
