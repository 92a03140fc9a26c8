"""The shipped HAProxy configuration over real nodes, each on a loopback address of its own."""

import os
import shutil
import socket
import socketserver
import struct
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx

from opwire_service.process import local_server
from opwire_service.settings import ServerSettings

CONFIGURATION = Path(__file__).parents[1] / "deploy" / "haproxy" / "haproxy.cfg"
HAPROXY = shutil.which("haproxy", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
# Only Linux answers on all of 127.0.0.0/8.
AVAILABLE = sys.platform == "linux" and HAPROXY is not None

_HEADER_BYTES = 12
_TYPE_A = b"\0\1"


class _NameServer(socketserver.BaseRequestHandler):
    """Answers any name with the nodes' addresses, as Docker and Kubernetes do for a service."""

    def handle(self):
        query, connection = self.request
        question = query[_HEADER_BYTES : query.index(0, _HEADER_BYTES) + 5]
        hosts = list(self.server.hosts) if question[-4:-2] == _TYPE_A else []
        # In another order each time, so that a restarted proxy numbers the nodes differently.
        self.server.turn += 1
        hosts.sort(key=lambda host: hash((host, self.server.turn)))
        header = query[:2] + struct.pack("!5H", 0x8180, 1, len(hosts), 0, 0)
        record = struct.pack("!3HIH", 0xC000 + _HEADER_BYTES, 1, 1, 0, 4)
        records = b"".join(record + socket.inet_aton(host) for host in hosts)
        connection.sendto(header + question + records, self.client_address)


@contextmanager
def _reserved_port():
    """Bound and never listened on, which keeps it free through a restart of its user."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


class LocalPool:
    """Has a `url` and a `token`, as a server does. `nodes` maps each node's number to it."""

    def __init__(self, cleanup, state_dir, variables):
        self.state_dir, self.nodes, self._cleanup = state_dir, {}, cleanup
        proxy_port, self._port = (cleanup.enter_context(_reserved_port()) for _ in range(2))
        self.url = f"http://127.0.0.1:{proxy_port}"
        dns = cleanup.enter_context(socketserver.UDPServer(("127.0.0.1", 0), _NameServer))
        dns.hosts, dns.turn = set(), 0
        threading.Thread(target=dns.serve_forever, args=(0.05,), daemon=True).start()
        cleanup.callback(dns.shutdown)
        self._hosts = dns.hosts
        self._variables = {
            "OPWIRE_POOL_BIND": f"127.0.0.1:{proxy_port}",
            "OPWIRE_POOL_DNS": f"127.0.0.1:{dns.server_address[1]}",
            "OPWIRE_POOL_NODES": f"node.test:{self._port}",
            "OPWIRE_POOL_CONNECTIONS": "2000",
            **variables,
        }

    @property
    def token(self):
        return ServerSettings(state_dir=self.state_dir).resolve_token()

    def add_node(self, number, *flags):
        """Start a node, in the place of any that had this number, and enter it in DNS."""
        host = f"127.0.0.{number + 2}"
        flags = (f"--host={host}", f"--port={self._port}", f"--state-dir={self.state_dir}", *flags)
        # With no token given, the nodes agree on one through the state directory.
        node = self._cleanup.enter_context(local_server(*flags, env={"OPWIRE_TOKEN": ""}))
        self.nodes[number] = node._replace(token=self.token)
        self._hosts.add(host)

    def start_proxy(self):
        command = ["setpriv", "--pdeathsig=KILL", HAPROXY, "-db", "-f", CONFIGURATION]
        self.proxy = subprocess.Popen(command, env=self._variables | {"PATH": os.environ["PATH"]})
        self._cleanup.callback(self.kill_proxy)

    def kill_proxy(self):
        self.proxy.kill()
        self.proxy.wait()

    def await_ready(self, path="/health/ready", **options):
        deadline = time.monotonic() + 20
        while self.proxy.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if httpx.get(self.url + path, trust_env=False, **options).is_success:
                    return
            time.sleep(0.05)
        raise RuntimeError("the pool did not become ready; see HAProxy's messages")


@contextmanager
def local_pool(state_dir, **variables):
    """A pool with no nodes and no proxy yet. What it starts stops with the block."""
    with ExitStack() as cleanup:
        yield LocalPool(cleanup, state_dir, variables)
