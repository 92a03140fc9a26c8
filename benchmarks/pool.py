"""What a second node gains, and what the proxy costs: `python -m benchmarks.pool`."""

import argparse
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import numpy as np

import opwire
from benchmarks.local_pool import AVAILABLE, local_pool

MIB = 2**20
CLIENTS = 4
# Longer than the proxy takes to find a node and check it.
SETTLE_SECONDS = 3


def report(what, value, unit):
    print(f"{what:58}{value:10.2f} {unit}", flush=True)


def cpu_seconds(process):
    threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def resident_bytes(process):
    return int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * os.sysconf(
        "SC_PAGESIZE"
    )


def add_pinned_node(pool, number):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {sorted(cores)[number]})  # which the node inherits
    try:
        pool.add_node(number, "--memory-limit=4GiB")
    finally:
        os.sched_setaffinity(0, cores)
    time.sleep(SETTLE_SECONDS)


@contextmanager
def contexts(server, count):
    with ExitStack() as opened:
        yield [opened.enter_context(opwire.connect(server.url, server.token)) for _ in range(count)]


def throughput(pool, size, seconds):
    """GFLOP/s of all the clients together, each multiplying matrices and reading a result."""

    def work(context, until):
        x, products = opwire.full((size, size), 1 / size, opwire.float32, device=context), 0
        while not products or time.perf_counter() < until:
            np.testing.assert_allclose((x @ x @ x @ x @ x)[0, 0].item(), 1 / size, rtol=1e-3)
            products += 4
        return products

    with contexts(pool, CLIENTS) as opened, ThreadPoolExecutor(CLIENTS) as threads:
        list(threads.map(work, opened, [0] * CLIENTS))
        start = time.perf_counter()
        products = sum(threads.map(work, opened, [start + seconds] * CLIENTS))
        return 2 * size**3 * products / (time.perf_counter() - start) / 1e9


@contextmanager
def calls(server, nbytes):
    """What is timed, on a pool or directly on its node."""
    headers = {"authorization": f"Bearer {server.token}"}
    with (
        contexts(server, 1) as (context,),
        httpx.Client(base_url=server.url, headers=headers, trust_env=False) as http,
    ):
        small, data = opwire.ones(16, opwire.float32, device=context), np.ones(nbytes, np.uint8)
        large = opwire.asarray(data, device=context)
        by_name = {"args": [{"dtype": "float32", "shape": [2], "data": [1, 2]}]}
        yield {
            "small operator and read": lambda: (small + small).numpy(),
            "call by name": lambda: http.post("/v1/ops/sum", json=by_name).raise_for_status(),
            "opening and closing a context": lambda: opwire.connect(
                server.url, server.token
            ).close(),
            f"upload of {nbytes // MIB} MiB": lambda: opwire.asarray(data, device=context),
            f"download of {nbytes // MIB} MiB": large.numpy,
        }


def timings(call, seconds):
    times, end = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def report_delays(pool, nbytes, seconds, turns=4):
    with calls(pool.nodes[0], nbytes) as direct, calls(pool, nbytes) as proxied:
        for name in direct:
            without, through, cpu = [], [], 0
            direct[name](), proxied[name]()
            for _ in range(turns):
                without += timings(direct[name], seconds / turns / 2)
                before = cpu_seconds(pool.proxy)
                through += timings(proxied[name], seconds / turns / 2)
                cpu += cpu_seconds(pool.proxy) - before
            report(f"{name}: direct", 1e6 * statistics.median(without), "µs")
            report(f"{name}: through the proxy", 1e6 * statistics.median(through), "µs")
            report(f"{name}: the proxy's CPU time", 1e6 * cpu / len(through), "µs")


def report_idle_cost(pool, seconds):
    processes = {
        "the proxy": pool.proxy,
        **({"a node": pool.nodes[0].process} if pool.nodes else {}),
    }
    before = {name: cpu_seconds(process) for name, process in processes.items()}
    time.sleep(seconds)
    for name, process in processes.items():
        used = (cpu_seconds(process) - before[name]) / seconds
        report(f"idle pool of {len(pool.nodes)}: CPU time of {name}", 1e6 * used, "µs/s")


def report_memory(pool, count):
    with contexts(pool, CLIENTS):
        before = resident_bytes(pool.proxy)
        with contexts(pool, count) as opened:
            for context in opened:
                context.synchronize()
            grown = resident_bytes(pool.proxy) - before
    report("the proxy's memory", before / MIB, "MiB")
    report("the proxy's memory for each idle context", grown / count / 1024, "KiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=8, help="for each figure")
    parser.add_argument("--size", type=int, default=1024, help="of the matrices")
    parser.add_argument("--mib", type=int, default=256, help="in a bulk transfer")
    parser.add_argument("--contexts", type=int, default=200, help="for the figure of memory")
    options = parser.parse_args()
    if not AVAILABLE or len(os.sched_getaffinity(0)) < 2:
        parser.error("this needs Linux, haproxy and two cores")
    os.environ["OPWIRE_SHARED_MEMORY"] = "0"  # or direct transfers would not use the network
    os.environ["OPWIRE_KEEP_UPLOADS"] = "0"  # or an array would cross it only once
    with tempfile.TemporaryDirectory() as state, local_pool(Path(state)) as pool:
        pool.start_proxy()
        pool.await_ready("/health/live")
        report_idle_cost(pool, options.seconds)
        rates = []
        for number in range(2):
            add_pinned_node(pool, number)
            report_idle_cost(pool, options.seconds)
            if number == 0:
                report_memory(pool, options.contexts)
                report_delays(pool, options.mib * MIB, options.seconds)
            rates.append(throughput(pool, options.size, options.seconds))
            report(f"pool of {number + 1}: throughput", rates[-1], "GFLOP/s")
        report("two nodes against one", rates[1] / rates[0], "times")


if __name__ == "__main__":
    main()
