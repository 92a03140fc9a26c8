"""A torch.distributed.rpc caller and its worker, each in a process of its own, on loopback.

Both poll without pause, even when idle. So they are stopped except during their own turns.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed import rpc

from benchmarks.harness import SelfTimed, normal, turn_seconds

LINKS, BULK = 1000, 2**26
_WORKER = "worker"
_call = partial(rpc.rpc_sync, _WORKER)

# The worker's resident tensors.
_held: dict[str, torch.Tensor] = {}


def put(name: str, tensor: torch.Tensor) -> None:
    _held[name] = tensor


def get(name: str) -> torch.Tensor:
    return _held[name]


def add_held(first: str, second: str) -> torch.Tensor:
    return _held[first] + _held[second]


def add_into(result: str, first: str, second: str) -> None:
    _held[result] = _held[first] + _held[second]


def add_references(first: rpc.RRef, second: rpc.RRef) -> torch.Tensor:
    return first.local_value() + second.local_value()


def _contenders() -> dict[str, Callable[[], Any]]:
    x, y, bulk = map(torch.from_numpy, (normal(16), normal(16, seed=1), normal(BULK)))
    for name, tensor in (("x", x), ("y", y), ("bulk", bulk)):
        _call(put, (name, tensor))
    first, step = (rpc.remote(_WORKER, get, (name,)) for name in "xy")

    def by_reference() -> Any:
        total = first
        for _ in range(LINKS):
            total = rpc.remote(_WORKER, add_references, (total, step))
        return total.to_here()

    def pipelined() -> Any:
        sources = ["x", *["total"] * (LINKS - 1)]
        torch.futures.wait_all(
            [rpc.rpc_async(_WORKER, add_into, ("total", s, "y")) for s in sources]
        )
        return _call(get, ("total",))

    def upload() -> Any:
        _call(put, ("bulk", bulk))
        return bulk[-8:]

    return {
        "resident": lambda: _call(add_held, ("x", "y")),
        "by value": lambda: _call(torch.add, (x, y)),
        "RRefs": by_reference,
        "pipelined": pipelined,
        "upload": upload,
        "download": lambda: _call(get, ("bulk",)),
    }


def _join(name: str, rank: int, rendezvous: str) -> None:
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # One thread runs calls in the order sent, so that a chain need not wait for each link.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{rendezvous}", num_worker_threads=1 if rank else 16
    )
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)


def work(rendezvous: str) -> None:
    threading.Thread(target=_join, args=(_WORKER, 1, rendezvous), daemon=True).start()
    sys.stdin.read()  # until the benchmark ends, however it does
    os._exit(0)


def ask(rendezvous: str) -> None:
    _join("caller", 0, rendezvous)
    contenders = _contenders()
    for line in sys.stdin:
        wanted, _, name = line.strip().partition(" ")
        run = contenders[name]
        pickle.dump(turn_seconds(run) if wanted == "time" else run().numpy(), sys.stdout.buffer)
        sys.stdout.flush()
    os._exit(0)


@cache
def _processes() -> list[subprocess.Popen[bytes]]:
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    processes = []
    for role in ("ask", "work"):
        code = f"import sys, {__name__} as peer; peer.{role}(sys.argv[1])"
        command = [sys.executable, "-c", code, Path(folder.name, "rendezvous")]
        # A stopped process in a group of its own is hung up on when its parent dies.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        processes.append(subprocess.Popen(command, process_group=0, **pipes))
    return processes


def _request(wanted: str, name: str) -> Any:
    caller, _ = processes = _processes()
    for process in processes:
        process.send_signal(signal.SIGCONT)
    os.write(caller.stdin.fileno(), f"{wanted} {name}\n".encode())
    answer = pickle.load(caller.stdout)
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    return answer


def contender(name: str) -> SelfTimed:
    return SelfTimed(
        partial(_request, "run", name), partial(_request, "time", name), whole_turn=True
    )
