"""A torch.distributed.rpc worker in a process of its own, on loopback."""

import atexit
import os
import subprocess
import sys
import tempfile
import threading
from functools import cache
from pathlib import Path

import torch
from torch.distributed import rpc

WORKER = "worker"

# The worker's resident tensors.
held: dict[str, torch.Tensor] = {}


def put(name: str, tensor: torch.Tensor) -> None:
    held[name] = tensor


def get(name: str) -> torch.Tensor:
    return held[name]


def add_held(first: str, second: str) -> torch.Tensor:
    return held[first] + held[second]


def add_into(result: str, first: str, second: str) -> None:
    held[result] = held[first] + held[second]


def add_references(first: rpc.RRef, second: rpc.RRef) -> torch.Tensor:
    return first.local_value() + second.local_value()


def _join(name: str, rank: int, rendezvous: str) -> None:
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # One thread runs calls in the order sent, so that a chain need not wait for each link.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{rendezvous}", num_worker_threads=1 if rank else 16
    )
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)


def serve(rendezvous: str) -> None:
    threading.Thread(target=_join, args=(WORKER, 1, rendezvous), daemon=True).start()
    sys.stdin.read()  # until the benchmark ends, however it does
    os._exit(0)


@cache
def start() -> subprocess.Popen[bytes]:
    folder = tempfile.TemporaryDirectory()
    rendezvous = str(Path(folder.name, "rendezvous"))
    code = f"import sys, {__name__} as peer; peer.serve(sys.argv[1])"
    worker = subprocess.Popen([sys.executable, "-c", code, rendezvous], stdin=subprocess.PIPE)
    _join("client", 0, rendezvous)
    atexit.register(folder.cleanup)
    atexit.register(rpc.shutdown, graceful=False)
    return worker
