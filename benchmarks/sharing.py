"""One tenant's delays while others keep the server busy: `python -m benchmarks.sharing`."""

import argparse
import multiprocessing
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np

import opwire
from opwire.wire.messages import Upload
from opwire_service.process import local_server
from opwire_service.tenants import TenantsFile

MIB = 2**20


def multiply_large_matrices(context, under_way):
    x = opwire.ones((2048, 2048), opwire.float32)
    while under_way():
        (x @ x)[0, 0].item()


def flood_with_tiny_operators(context, under_way):
    x = opwire.zeros(4)
    while under_way():
        for _ in range(1000):
            x = x + 1


def download(context, under_way):
    x = opwire.ones(64 * MIB, opwire.uint8)
    while under_way():
        x.numpy()


def stall_mid_upload(context, under_way):
    def pieces(start):
        yield bytes(MIB)
        while under_way():
            time.sleep(0.1)

    handle = context.next_number()
    reserve = [Upload(handle, 64 * MIB)]
    context.batcher.wait(context.batcher.send(0, uploads=reserve, wait="stream"))
    context.transport.upload(handle, 64 * MIB, pieces)


def exceed_the_quota(context, under_way):
    while under_way():
        with suppress(opwire.OutOfMemoryError):
            opwire.ones(512 * MIB, opwire.uint8)[0].item()


NEIGHBOURS = (
    multiply_large_matrices,
    flood_with_tiny_operators,
    download,
    stall_mid_upload,
    exceed_the_quota,
)


def _live_as(neighbour, url, token, started):
    def under_way():
        if not started.closed:
            started.send(True)
            started.close()
        return multiprocessing.parent_process().is_alive()

    neighbour(opwire.connect(url, token), under_way)


@contextmanager
def neighbours(url, tenants):
    """Each is a tenant in a process of its own, and is at work for as long as the block is."""
    spawn, processes, signals = multiprocessing.get_context("spawn"), [], []
    try:
        for neighbour in NEIGHBOURS:
            token = tenants.add(neighbour.__name__, quota=256 * MIB)
            signal, started = spawn.Pipe(duplex=False)
            with started:
                process = spawn.Process(target=_live_as, args=(neighbour, url, token, started))
                process.start()
            processes.append(process)
            signals.append(signal)
        for signal in signals:
            signal.recv()
        yield
        if not all(process.is_alive() for process in processes):
            raise RuntimeError("a neighbour stopped early")
    finally:
        for neighbour, process in zip(NEIGHBOURS, processes, strict=False):
            process.kill()
            process.join()
            tenants.revoke(neighbour.__name__)


def report(scene, calls, seconds):
    times = {name: [] for name in calls}
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(1000 * (time.perf_counter() - start))
            time.sleep(0.002)
    for name, taken in times.items():
        p50, p99 = np.percentile(taken, [50, 99])
        print(f"{scene:17}{name:25}p50 {p50:6.1f} ms   p99 {p99:6.1f} ms   ({len(taken)} calls)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as state, local_server(f"--state-dir={state}") as server:
        tenants = TenantsFile(Path(state))
        with (
            opwire.connect(server.url, tenants.add("timed")),
            httpx.Client(base_url=server.url, trust_env=False) as http,
        ):
            x = opwire.ones((256, 256), opwire.float32)
            calls = {
                "256×256 matmul and read": lambda: (x @ x).numpy(),
                "health": lambda: http.get("/health/live").raise_for_status(),
            }
            report("alone", calls, seconds / 4)
            with neighbours(server.url, tenants):
                report("with neighbours", calls, seconds)


if __name__ == "__main__":
    main()
