"""A pool with no proxy before it: the client is given every node's address, and picks one."""

import math
import os
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from opwire.runtime.network.remote import RemoteTransport
from opwire.runtime.network.rest import Rest
from opwire.wire.errors import ContextLostError, LimitError, OpwireError, ServerUnreachableError
from opwire.wire.messages import Status

# A node that takes longer to tell its load is tried last.
_ASK_SECONDS = 1.0


@contextmanager
def _silence_as_loss() -> Iterator[None]:
    try:
        yield
    except ServerUnreachableError as error:
        raise ContextLostError(
            "the context's node has stopped answering; call opwire.connect for one on another"
        ) from error


class _NodeTransport(RemoteTransport):
    """Reports a dead node as a pool's proxy does, so that one `except` serves both kinds."""

    send = _silence_as_loss()(RemoteTransport.send)
    receive = _silence_as_loss()(RemoteTransport.receive)
    upload = _silence_as_loss()(RemoteTransport.upload)
    memory_stats = _silence_as_loss()(RemoteTransport.memory_stats)
    reset_peak = _silence_as_loss()(RemoteTransport.reset_peak)
    status = _silence_as_loss()(RemoteTransport.status)
    publish = _silence_as_loss()(RemoteTransport.publish)
    lookup = _silence_as_loss()(RemoteTransport.lookup)
    share = _silence_as_loss()(RemoteTransport.share)
    list_published = _silence_as_loss()(RemoteTransport.list_published)
    unpublish = _silence_as_loss()(RemoteTransport.unpublish)
    _finish_download = _silence_as_loss()(RemoteTransport._finish_download)


def open_on_a_node(
    addresses: str,
    token: str | None,
    route: str,
    lease: float | None,
    ca: str | os.PathLike[str] | None,
    shared_memory: bool | None,
    place: int | None,
) -> RemoteTransport:
    """Open a context on the node at `place`, else on the lightest; or on the next, if it will not.

    Ranks that start together would all find the same node lightest, so they go by their place.
    """
    nodes = addresses.split(",")
    if place is None:
        nodes = _lightest_first(nodes, token, ca)
    else:
        nodes = nodes[place % len(nodes) :] + nodes[: place % len(nodes)]
    refusals: list[OpwireError] = []
    for address in nodes:
        try:
            return _NodeTransport(address, token, route, lease, ca, shared_memory)
        except (ServerUnreachableError, LimitError) as error:
            refusals.append(error)
    raise type(refusals[0])(f"none of the {len(nodes)} nodes opens a context: {refusals[0]}")


def _lightest_first(
    nodes: list[str], token: str | None, ca: str | os.PathLike[str] | None
) -> list[str]:
    def load(address: str) -> float:
        with closing(Rest(address, token, ca)) as rest:
            try:
                return rest.call("GET", "/v1/status", Status, timeout=_ASK_SECONDS).contexts
            except OpwireError:
                return math.inf

    # Or clients that start together would break ties alike. The program may have seeded `random`.
    random.SystemRandom().shuffle(nodes)
    with ThreadPoolExecutor(len(nodes)) as threads:
        loads = dict(zip(nodes, threads.map(load, nodes), strict=True))
    return sorted(loads, key=loads.__getitem__)
