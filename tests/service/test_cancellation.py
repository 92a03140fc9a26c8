"""Work stops when nobody wants it any more."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import opwire
from opwire_service.embedded import EmbeddedTransport
from opwire_service.engine.engine import Engine
from opwire_service.engine.settings import EngineSettings
from opwire_service.process import local_server
from opwire_service.tenants import TenantsFile
from tests.helpers import eventually, http_client

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def long_attention():
    """Minutes of work, in a C kernel's many tasks."""
    x = opwire.ones((1, 1, 2**19, 16), "float32")
    return opwire.nn.scaled_dot_product_attention(x, x, x)


def long_factorisation():
    """With two threads, a call of LAPACK on each, which takes many seconds."""
    return opwire.linalg.svdvals(opwire.random.normal(size=(2, 3500, 3500), dtype="float64"))


def cpu_seconds(task):
    fields = Path(f"/proc/{task}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def await_work(server):
    before = cpu_seconds(server.process.pid)
    eventually(lambda: cpu_seconds(server.process.pid) > before + 0.7)


def is_idle(server):
    before = cpu_seconds(server.process.pid)
    time.sleep(0.3)
    return cpu_seconds(server.process.pid) < before + 0.03


def status(server):
    with http_client(server) as http:
        return http.get("/v1/status").json()


@linux_only
def test_an_operator_stops_when_its_context_closes_or_its_token_is_revoked(tmp_path):
    tenants = TenantsFile(tmp_path)
    token = tenants.add("ada")
    with local_server(f"--state-dir={tmp_path}") as server:
        for end in (lambda context: context.close(), lambda _: tenants.revoke("ada")):
            with opwire.connect(server.url, token) as context:
                kept = long_attention()
                await_work(server)
                end(context)
                eventually(lambda: is_idle(server))
                assert status(server)["queued_batches"] == status(server)["allocated_bytes"] == 0
                del kept


@linux_only
def test_a_library_call_is_abandoned_and_holds_up_neither_work_nor_exit(monkeypatch):
    monkeypatch.setenv("OPWIRE_THREADS", "2")
    with local_server() as server:
        with opwire.connect(server.url, server.token):
            kept = long_factorisation()
            await_work(server)
        eventually(lambda: status(server)["queued_batches"] == 0)
        threads = [int(x.name) for x in Path(f"/proc/{server.process.pid}/task").iterdir()]
        assert 19 in [os.getpriority(os.PRIO_PROCESS, thread) for thread in threads]
        # The call is still using its memory.
        assert status(server)["allocated_bytes"] >= kept.size * 3500 * 8
        with opwire.connect(server.url, server.token):
            assert (opwire.ones((900, 900)) @ opwire.ones((900, 900))).min().item() == 900
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(15) == 0


def test_a_program_exits_with_its_own_status_during_a_library_call(monkeypatch):
    monkeypatch.setenv("OPWIRE_THREADS", "2")
    program = (
        "import sys, time, opwire\n"
        "from tests.service.test_cancellation import long_factorisation\n"
        "kept = long_factorisation(); time.sleep(1); sys.exit(7)"
    )
    assert subprocess.run([sys.executable, "-c", program], timeout=30, check=False).returncode == 7


def test_a_cancelled_session_finishes_the_write_that_it_has_begun(tmp_path):
    engine = Engine(EngineSettings(state_dir=tmp_path))
    shared = engine.tenancy().open().context
    transport = EmbeddedTransport(engine, engine.tenancy(), shared)
    with opwire.Context(transport, tended=False) as client:
        x = opwire.zeros(2**24, "float64", device=client)
        client.synchronize()
        for _ in range(8):
            x += opwire.ones((), device=client)
            client.batcher.flush()
        eventually(lambda: shared.running() or not shared.queued_batches)
        transport._session.cancel()
        eventually(lambda: not shared.queued_batches)
        values = shared.registry.buffers[x.buffer.handle].array
        assert values.min() == values.max()
    engine.shut_down()


CLIENT = """
import sys, time, opwire
opwire.connect(*sys.argv[1:3], transport="rest")
x = opwire.ones(2**20); print(x[0].item(), flush=True); time.sleep(300)
"""


@linux_only
def test_a_client_on_this_host_is_freed_when_its_process_ends(shared):
    _, token = shared.add()
    command = [sys.executable, "-c", CLIENT, shared.url, token]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE) as client,
        http_client(shared, token) as http,
    ):
        try:
            client.stdout.readline()
            # Neither a stopped process nor a name that fits no process here has ended.
            client.send_signal(signal.SIGSTOP)
            elsewhere = {"opwire-process": f"{client.pid} {'0' * 32}"}
            http.post("/v1/contexts", json={}, headers=elsewhere).raise_for_status()
            time.sleep(0.6)
            assert http.get("/v1/status").json()["contexts"] == 2
        finally:
            client.kill()
        eventually(lambda: http.get("/v1/status").json()["allocated_bytes"] == 0)
        assert http.get("/v1/status").json()["contexts"] == 1
