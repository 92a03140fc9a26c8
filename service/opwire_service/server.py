"""Serves an engine on a port."""

import gc
import signal
import socket
import sys
from contextlib import ExitStack

import uvicorn

from opwire.runtime.local_token import announced
from opwire.wire.messages import MAX_MESSAGE_BYTES
from opwire.wire.units import format_bytes
from opwire_service.api.app import create_app
from opwire_service.engine.engine import Engine
from opwire_service.settings import ServerSettings


def serve(settings: ServerSettings) -> None:
    """Run until SIGINT or SIGTERM. The first line printed ends with the server's URL."""
    token = settings.resolve_token()
    with ExitStack() as cleanup:
        listener = cleanup.enter_context(_listen(settings.host, settings.port))
        ip, port = listener.getsockname()[:2]
        engine = Engine(settings)
        cleanup.callback(engine.shut_down)
        if settings.token is None:
            cleanup.enter_context(announced(ip, port, settings.token_file))
        config = uvicorn.Config(
            create_app(engine, token),
            # Each worker would be a process with a registry of its own.
            workers=1,
            access_log=False,
            log_level="warning",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=3,
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            # Clients read only when they wait, so pings would go unanswered. Leases do this job.
            ws_ping_interval=None,
        )
        config.load()
        # Keep pauses short for whoever shares the interpreter with a busy client.
        gc.freeze()
        sys.setswitchinterval(0.001)
        # uvicorn raises the signal again once it has stopped; this lets the clean-up run.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        url = f"http://[{ip}]:{port}" if ":" in ip else f"http://{ip}:{port}"
        token_source = "OPWIRE_TOKEN" if settings.token else f"{settings.token_file}"
        print(
            f"opwire is serving at {url}\n"
            f"  device {engine.device.name} ({engine.device.instruction_set}), "
            f"{engine.device.threads} threads, {format_bytes(settings.memory_limit)} of memory\n"
            f"  clients need the token in {token_source}",
            flush=True,
        )
        # uvicorn closes its socket early. The port must stay ours while clients send it the token.
        uvicorn.Server(config).run([cleanup.enter_context(listener.dup())])


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise OSError(
            f"cannot listen on host {host!r}, port {port}: {error}; choose another --host or --port"
        ) from None
