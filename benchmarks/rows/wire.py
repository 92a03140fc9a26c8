"""The cost of being remote, against torch.distributed.rpc."""

import atexit
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial

import opwire
from benchmarks.harness import OPWIRE, Contenders, Row, Rows, normal
from benchmarks.peers import torch_rpc as peer
from opwire.runtime.current import using
from opwire_service.process import local_server


def operands() -> list[opwire.Tensor]:
    return [opwire.asarray(normal(16, seed=seed)) for seed in (0, 1)]


def peers(*names: str) -> Contenders:
    return {f"torch RPC, {name}": peer.contender(name) for name in names}


def one_call() -> Contenders:
    x, y = operands()
    return {OPWIRE: lambda: (x + y).numpy(), **peers("resident", "by value")}


def chain() -> Contenders:
    x, y = operands()

    def ours() -> object:
        total = x
        for _ in range(peer.LINKS):
            total = total + y
        return total.numpy()

    return {OPWIRE: ours, **peers("RRefs", "pipelined")}


@cache
def over_tcp() -> opwire.Context:
    """A context without shared memory, which does not become this thread's current one."""
    cleanup = ExitStack()
    atexit.register(cleanup.close)
    server = cleanup.enter_context(local_server())
    with using(opwire.current_context()):
        return cleanup.enter_context(opwire.connect(server.url, server.token, shared_memory=False))


def upload(device: Callable[[], opwire.Context]) -> Contenders:
    array, context = normal(peer.BULK).copy(), device()

    def ours() -> object:
        array[:: 2**16] += 1  # or a server that has kept it would not be sent it again
        return opwire.asarray(array, device=context)[-8:].numpy()

    return {OPWIRE: ours, "torch RPC": peer.contender("upload")}


def download(device: Callable[[], opwire.Context]) -> Contenders:
    x = opwire.asarray(normal(peer.BULK), device=device())
    return {OPWIRE: x.numpy, "torch RPC": peer.contender("download")}


def rows() -> Rows:
    yield Row("wire", "add 16 floats and read them", one_call)
    yield Row("wire", f"a chain of {peer.LINKS:,} such additions", chain)
    for route, device in {"one host": opwire.current_context, "TCP": over_tcp}.items():
        yield Row("wire", f"upload 256 MiB, {route}", partial(upload, device))
        yield Row("wire", f"download 256 MiB, {route}", partial(download, device))
