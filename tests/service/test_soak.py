"""Many clients at once, and for a long time. SOAK_SECONDS sets how long."""

import math
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, product
from socket import SHUT_RDWR

import numpy as np
import pytest
from websockets.sync.client import connect

import opwire
from opwire.prims.layout import strided
from opwire_service.process import local_server
from tests.helpers import environment, eventually, http_client, memory_of

SECONDS = float(os.environ.get("SOAK_SECONDS", "30"))

VICTIM = """
import numpy, opwire
kept = opwire.ones(10**6)
print(float(kept.sum()), flush=True)
for size in range(300, 10**6):
    x = opwire.asarray(numpy.ones((size, size), "float32"))
    (x @ x).numpy()
"""


def check_some_work(rng, largest):
    rows, inner, columns = rng.integers(1, largest, 3)
    a, b = rng.integers(-9, 9, (rows, inner)), rng.integers(-9, 9, (inner, columns))
    x = opwire.asarray(a.astype("float32")) @ opwire.asarray(b.astype("float32"))
    x[::2] += 1
    expected = a.astype("float64") @ b
    expected[::2] += 1
    np.testing.assert_array_equal(x.T.numpy(), expected.T)
    with pytest.raises(opwire.IndexOutOfRangeError):
        x[opwire.asarray([rows])].numpy()


def test_64_clients_at_once_get_right_answers(server):
    all_connected = threading.Barrier(64, timeout=60)

    def work(seed):
        transport = "rest" if seed % 4 == 0 else "websocket"
        with opwire.connect(server.url, server.token, transport=transport):
            all_connected.wait()
            rng = np.random.default_rng(seed)
            for _ in range(3):
                check_some_work(rng, 100)

    with ThreadPoolExecutor(64) as pool:
        list(pool.map(work, range(64)))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_dropped_socket_leaves_no_message_behind():
    message = bytes(4 * 2**20)

    def send_and_drop(server, context):
        url = f"ws{server.url.removeprefix('http')}/v1/contexts/{context}/socket"
        headers = {"authorization": f"Bearer {server.token}"}
        with connect(url, additional_headers=headers, proxy=None) as socket:
            socket.send(message)
            socket.recv()  # its refusal
            socket.socket.shutdown(SHUT_RDWR)

    with local_server() as server, http_client(server) as http:
        context = http.post("/v1/contexts", json={}).json()["id"]
        send_and_drop(server, context)
        before = memory_of(server.process)
        for _ in range(40):
            send_and_drop(server, context)
        assert memory_of(server.process) - before < 10 * len(message)


def churn(server, seeds, until):
    """Returns how many clients closed, and how many were killed."""

    def come_and_go(transport):
        for visits in count():
            if time.monotonic() > until:
                return visits
            rng = np.random.default_rng(next(seeds))
            with opwire.connect(server.url, server.token, transport=transport, lease=120):
                for _ in range(10):
                    check_some_work(rng, rng.choice([40, 40, 600]))

    def get_killed():
        for kills in count():
            if time.monotonic() > until:
                return kills
            command, env = [sys.executable, "-c", VICTIM], environment(server)
            with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as victim:
                victim.stdout.readline()
                time.sleep(np.random.default_rng(next(seeds)).random() / 2)
                victim.kill()

    with ThreadPoolExecutor(3) as pool:
        killed = pool.submit(get_killed)
        return sum(pool.map(come_and_go, ["websocket", "rest"])), killed.result()


def fill_caches(server):
    """Sends more shapes than are kept. A timed warm-up sends too few on a busy machine."""
    side = math.isqrt(strided.cache_info().maxsize) + 1
    with opwire.connect(server.url, server.token, lease=120):
        for shape in product(range(1, side + 1), repeat=2):
            opwire.negative(opwire.ones(shape, opwire.float32))
        opwire.synchronize()


def resident_once_empty(server):
    with http_client(server) as http:
        figures = ("contexts", "queued_batches", "allocated_bytes", "reserved_bytes")
        eventually(lambda: not any(map(http.get("/v1/status").json().get, figures)), 60)
    time.sleep(0.3)  # the heap is trimmed just after the cache
    return memory_of(server.process)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.timeout(SECONDS + 300)
def test_a_soak_leaves_nothing_behind():
    # The limit also bounds the cache of plans, so that the warm-up fills it.
    with local_server("--lease=2", "--memory-limit=256MiB") as server:
        fill_caches(server)
        start, seeds = time.monotonic(), count()
        churn(server, seeds, start + SECONDS / 3)
        warm = resident_once_empty(server)
        closed, killed = churn(server, seeds, max(start + SECONDS, time.monotonic() + SECONDS / 3))
        final = resident_once_empty(server)
    print(f"{closed} clients closed, {killed} killed; {warm >> 20} MiB, then {final >> 20} MiB")
    assert closed and killed
    assert final < 1.1 * warm
