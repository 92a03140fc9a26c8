"""What test_ray.py runs inside a network namespace. It must not run anywhere else."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import opwire
from opwire_service.settings import ServerSettings
from tests.helpers import eventually

URLS = ["http://127.0.0.1:8470", "http://127.0.0.1:8471"]
MEMORY = 2**28


def servers(port=""):
    """The ids of the nodes' processes. Only this namespace's processes are in sight."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            words = path.read_text().split("\0")
            if "serve" in words and (not port or f"--port={port}" in words):
                found.append(int(path.parent.name))
    return found


def use_pool(urls, token):
    one, two = sorted((opwire.connect(urls, token) for _ in URLS), key=repr)
    assert [one.transport.address, two.transport.address] == URLS
    assert (one.status()["threads"], one.status()["limit_bytes"]) == (1, MEMORY * 3 // 4)
    values = np.arange(9.0).reshape(3, 3)
    opwire.publish("weights", {"w": values}, device=one)
    x = opwire.asarray(values, device=one)
    y = (x @ x).to_device(two) @ opwire.lookup("weights", device=two)["w"]
    np.testing.assert_array_equal(y.numpy(), values @ values @ values)

    (victim,) = servers(8470)
    os.kill(victim, signal.SIGKILL)
    with pytest.raises(opwire.ContextLostError):
        x.numpy()
    np.testing.assert_array_equal(y.numpy(), values @ values @ values)

    def works_on_successor():
        with opwire.connect(urls, token) as context:
            np.testing.assert_array_equal(opwire.lookup("weights")["w"].numpy(), values)
            return context.transport.address == URLS[0]

    eventually(works_on_successor, seconds=90)
    assert servers(8470) != [victim]


def obstruct_a_restart(pool, token):
    with opwire.connect(URLS[1], token):
        bystander = opwire.arange(3)
        (victim,) = servers(8470)
        os.kill(victim, signal.SIGKILL)
        eventually(lambda: not Path(f"/proc/{victim}").exists())
        with socket.create_server(("127.0.0.1", 8470)):
            assert any("could not restart" in line for line in pool.stdout)

        def is_back():
            with opwire.connect(",".join(URLS), token) as context:
                return context.transport.address == URLS[0]

        eventually(is_back, seconds=90)
        assert bystander.tolist() == [0, 1, 2]


def main():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    assert os.getpid() == 1
    import ray  # noqa: PLC0415

    cluster = ray.init(
        address="local", include_dashboard=False, num_cpus=2, object_store_memory=2**27
    )
    address = cluster.address_info["gcs_address"]
    command = ["opwire", "pool", f"--ray={address}", "--nodes=2", f"--memory={MEMORY}"]
    pool = subprocess.Popen(
        [sys.executable, "-m", *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    urls = next(line for line in pool.stdout if line.startswith("opwire is serving")).split()[-1]
    assert urls == ",".join(URLS)
    eventually(lambda: "CPU" not in ray.available_resources())
    free, total = ray.available_resources(), ray.cluster_resources()
    assert total["memory"] - free["memory"] == 2 * MEMORY

    token = ServerSettings().resolve_token()
    use_pool(urls, token)
    obstruct_a_restart(pool, token)

    pool.terminate()
    assert pool.wait() == 0
    eventually(lambda: not servers() and ray.available_resources().get("CPU") == 2)
    ray.shutdown()


if __name__ == "__main__":
    main()
