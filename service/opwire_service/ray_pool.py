"""Nodes as Ray actors. Ray places and restarts them, and clients talk to them directly."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayActorError
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from opwire.wire.units import format_bytes
from opwire_service.process import local_server
from opwire_service.settings import ServerSettings

_PLACEMENT_SECONDS = 10
_POLL_SECONDS = 1.0


class Share(NamedTuple):
    """What Ray reserves for each node."""

    cpus: int
    memory: int
    gpus: float


class Node:
    """An actor that lives exactly as long as its server, which needs a process to itself."""

    def __init__(self, port: int, environment: dict[str, str], gpus: float) -> None:
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        flags = (f"--host={host}", f"--port={port}", *_gpu_flags(gpus))
        self._running = ExitStack()
        self._server = self._running.enter_context(local_server(*flags, env=environment))
        threading.Thread(target=self._die_with_server, daemon=True).start()

    def url(self) -> str:
        return self._server.url

    def _die_with_server(self) -> None:
        self._server.process.wait()
        os._exit(1)  # Ray restarts an actor that crashes, and not one that exits cleanly


def _gpu_flags(share: float) -> list[str]:
    """Ray does not enforce a share of a card, and a server would take most of what is free."""
    if not 0 < share < 1:
        return []
    from cupy.cuda import runtime  # noqa: PLC0415

    # Unlike asking what is free, this puts no context of the actor's own on the card.
    total = runtime.getDeviceProperties(0)["totalGlobalMem"]
    return [f"--memory-limit={int(total * share) * 9 // 10}"]


def run(address: str, count: int, share: Share, settings: ServerSettings) -> None:
    """Keep `count` nodes running until SIGINT or SIGTERM. Ray ends them with this process."""
    if settings.port + count > 2**16:
        raise ValueError(f"{count} ports from {settings.port} go past 65535; choose a lower --port")
    environment = _environment(share, settings)
    ray.init(address=address, logging_level=logging.WARNING)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    group = _reserve(count, share)
    actor: Any = ray.remote(Node)

    def start(index: int) -> Any:
        return actor.options(
            num_cpus=share.cpus,
            memory=share.memory,
            num_gpus=share.gpus,
            max_restarts=-1,
            max_task_retries=-1,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
        ).remote(settings.port and settings.port + index, environment, share.gpus)

    token_source = "OPWIRE_TOKEN" if settings.token else settings.token_file
    with suppress(KeyboardInterrupt):
        _follow(start, count, f"  clients need the token in {token_source}")


def _environment(share: Share, settings: ServerSettings) -> dict[str, str]:
    each_nodes_own = {"host", "port", "tls_cert", "tls_key", "drain"}
    values = settings.model_dump(exclude=each_nodes_own, exclude_none=True) | {
        "token": settings.resolve_token(),
        "state_dir": settings.state_dir.absolute(),
        "threads": share.cpus,
        # A GPU's memory sets its own limit.
        "memory_limit": "" if share.gpus else share.memory * 3 // 4,
        # Ray hides every GPU from an actor but its own.
        "device": "cuda:0" if share.gpus else settings.device,
    }
    return {f"OPWIRE_{name.upper()}": str(value) for name, value in values.items()}


def _reserve(count: int, share: Share) -> Any:
    """A place for each node. It restarts there, so its address lasts as long as its machine."""
    bundle = {"CPU": share.cpus, "memory": share.memory, "GPU": share.gpus}
    group = placement_group([bundle] * count, strategy="SPREAD")
    if not group.wait(_PLACEMENT_SECONDS):
        print(
            f"waiting until the cluster has room for {count} nodes, each with {share.cpus} CPUs, "
            f"{format_bytes(share.memory)} and {share.gpus:g} GPUs",
            file=sys.stderr,
        )
    return group


def _follow(start: Callable[[int], Any], count: int, note: str) -> None:
    """Print the nodes' addresses, and again whenever one has moved."""
    nodes = [start(index) for index in range(count)]
    printed: list[str] = []
    while True:
        urls = printed.copy() or [""] * count
        # Asking a node that is being restarted waits for its successor.
        for index, answer in enumerate([node.url.remote() for node in nodes]):
            try:
                urls[index] = ray.get(answer)
            except RayActorError as error:
                if not printed:
                    raise OSError(f"a node could not start: {error}") from None
                # Ray gives up on an actor whose constructor fails, as when its port is still taken.
                print(f"{urls[index]} could not restart; trying again", file=sys.stderr)
                nodes[index] = start(index)
        if urls != printed:
            print(f"opwire is serving at {','.join(urls)}\n{note}", flush=True)
            printed = urls
        time.sleep(_POLL_SECONDS)
