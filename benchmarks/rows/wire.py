"""The cost of being remote, against torch.distributed.rpc."""

import atexit
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial

import torch
from torch.distributed import rpc

import opwire
from benchmarks.harness import OPWIRE, Contenders, Row, Rows, normal
from benchmarks.peers import torch_rpc as peer
from opwire.runtime.current import using
from opwire_service.process import local_server

LINKS = 1000
call = partial(rpc.rpc_sync, peer.WORKER)


def operands() -> tuple[list[opwire.Tensor], list[torch.Tensor]]:
    peer.start()
    arrays = {"x": normal(16), "y": normal(16, seed=1)}
    for name, array in arrays.items():
        call(peer.put, (name, torch.tensor(array)))
    return list(map(opwire.asarray, arrays.values())), list(map(torch.tensor, arrays.values()))


def one_call() -> Contenders:
    (x, y), local = operands()
    return {
        OPWIRE: lambda: (x + y).numpy(),
        "torch RPC, resident": lambda: call(peer.add_held, ("x", "y")),
        "torch RPC, by value": lambda: call(torch.add, tuple(local)),
    }


def chain() -> Contenders:
    (x, y), _ = operands()
    first, step = (rpc.remote(peer.WORKER, peer.get, (name,)) for name in "xy")

    def ours() -> object:
        total = x
        for _ in range(LINKS):
            total = total + y
        return total.numpy()

    def by_reference() -> object:
        total = first
        for _ in range(LINKS):
            total = rpc.remote(peer.WORKER, peer.add_references, (total, step))
        return total.to_here()

    def pipelined() -> object:
        sources = ["x", *["total"] * (LINKS - 1)]
        calls = [rpc.rpc_async(peer.WORKER, peer.add_into, ("total", s, "y")) for s in sources]
        torch.futures.wait_all(calls)
        return call(peer.get, ("total",))

    return {OPWIRE: ours, "torch RPC, RRefs": by_reference, "torch RPC, pipelined": pipelined}


@cache
def over_tcp() -> opwire.Context:
    """A context without shared memory, which does not become this thread's current one."""
    cleanup = ExitStack()
    atexit.register(cleanup.close)
    server = cleanup.enter_context(local_server())
    with using(opwire.current_context()):
        return cleanup.enter_context(opwire.connect(server.url, server.token, shared_memory=False))


def upload(device: Callable[[], opwire.Context]) -> Contenders:
    peer.start()
    array = normal(2**26)
    send = partial(opwire.asarray, array, device=device())

    def theirs() -> object:
        call(peer.put, ("bulk", torch.from_numpy(array)))
        return array[-8:]

    return {OPWIRE: lambda: send()[-8:].numpy(), "torch RPC": theirs}


def download(device: Callable[[], opwire.Context]) -> Contenders:
    peer.start()
    array = normal(2**26)
    call(peer.put, ("bulk", torch.from_numpy(array)))
    x = opwire.asarray(array, device=device())
    return {OPWIRE: x.numpy, "torch RPC": lambda: call(peer.get, ("bulk",))}


def rows() -> Rows:
    yield Row("wire", "add 16 floats and read them", one_call)
    yield Row("wire", f"a chain of {LINKS:,} such additions", chain)
    for route, device in {"one host": opwire.current_context, "TCP": over_tcp}.items():
        yield Row("wire", f"upload 256 MiB, {route}", partial(upload, device))
        yield Row("wire", f"download 256 MiB, {route}", partial(download, device))
