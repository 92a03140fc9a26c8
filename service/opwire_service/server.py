"""Serves an engine on a port."""

import asyncio
import gc
import math
import resource
import signal
import socket
import sys
import time
from contextlib import ExitStack, suppress
from types import FrameType

import uvicorn

from opwire.array_api.catalog import served_functions
from opwire.runtime.network.local_token import announced
from opwire.wire.messages import MAX_MESSAGE_BYTES
from opwire.wire.units import format_bytes
from opwire_service.api.app import create_app
from opwire_service.api.connections import MAX_CONNECTIONS, BoundedHttp
from opwire_service.directory import Directory
from opwire_service.engine.engine import Engine
from opwire_service.logs import configure_logs
from opwire_service.settings import ServerSettings

_FAREWELL_SECONDS = 2
# How long a thread waits for the GIL. Among tenants, short waits matter more than few switches.
_SWITCH_SECONDS = 0.001


class _Server(uvicorn.Server):
    """At SIGTERM it opens no more contexts, and stops once the open ones have gone quiet."""

    def __init__(
        self, config: uvicorn.Config, engine: Engine, directory: Directory, drain_seconds: float
    ) -> None:
        super().__init__(config)
        self._engine = engine
        self._directory = directory
        self._state = config.app.state  # type: ignore[union-attr]
        self._drain_until = math.inf
        self._drain_seconds = drain_seconds

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGTERM and not self._state.stopping:
            self._state.stopping = True
            self._drain_until = time.monotonic() + self._drain_seconds
        else:
            super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        self._directory.refresh()  # or a revoked tenant's open sockets would go on working
        sys.setswitchinterval(_SWITCH_SECONDS / (10 if self._engine.traffic.is_shared else 1))
        if self._state.stopping and (self._engine.is_quiet or time.monotonic() > self._drain_until):
            return True
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_FAREWELL_SECONDS, self._drop_closing_connections)
        await super().shutdown(sockets)

    def _drop_closing_connections(self) -> None:
        """An idle client reads nothing, so it never answers the closing of its TLS session."""
        for connection in list(self.server_state.connections):
            if connection.transport.is_closing():
                connection.transport.abort()


def serve(settings: ServerSettings) -> None:
    """Run until SIGINT or SIGTERM. The first line printed ends with the server's URL."""
    token = settings.resolve_token()
    configure_logs(settings.log_level)
    _allow_open_files(2 * MAX_CONNECTIONS)
    with ExitStack() as cleanup:
        listener = cleanup.enter_context(_listen(settings.host, settings.port))
        ip, port = listener.getsockname()[:2]
        engine = Engine(settings)
        cleanup.callback(engine.shut_down)
        if settings.token is None:
            cleanup.enter_context(announced(ip, port, settings.token_file))
        directory = Directory(engine, token)
        config = uvicorn.Config(
            create_app(engine, directory, settings.origins),
            http=BoundedHttp,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
            log_config=None,
            # Each worker would be a process with a registry of its own.
            workers=1,
            access_log=False,
            log_level="warning",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_FAREWELL_SECONDS + 1,
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            # Clients read only when they wait, so pings would go unanswered. Leases do this job.
            ws_ping_interval=None,
        )
        config.load()
        # Keep pauses short for whoever shares the interpreter with a busy client.
        served_functions()
        gc.freeze()
        # One batch makes more objects than the default threshold, and none of them in cycles.
        gc.set_threshold(10_000)
        # uvicorn raises the signal again once it has stopped; this lets the clean-up run.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        scheme, host = "https" if settings.tls_cert else "http", f"[{ip}]" if ":" in ip else ip
        token_source = "OPWIRE_TOKEN" if settings.token else f"{settings.token_file}"
        print(
            f"opwire is serving at {scheme}://{host}:{port}\n"
            f"  device {engine.device.name} ({engine.device.instruction_set}), "
            f"{engine.device.threads} threads, {format_bytes(engine.allocator.limit)} of memory\n"
            f"  clients need the token in {token_source}",
            flush=True,
        )
        # uvicorn closes its socket early. The port must stay ours while clients send it the token.
        _Server(config, engine, directory, settings.drain).run(
            [cleanup.enter_context(listener.dup())]
        )


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise OSError(
            f"cannot listen on host {host!r}, port {port}: {error}; choose another --host or --port"
        ) from None


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
