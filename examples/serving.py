"""Connects an example to the server at OPWIRE_URL, or else starts one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import opwire


@contextmanager
def server_context() -> Iterator[opwire.Context]:
    if os.environ.get("OPWIRE_URL"):
        with opwire.connect() as context:
            yield context
        return
    from opwire_service.process import local_server  # noqa: PLC0415  (opwire-client has none)

    with local_server() as server, opwire.connect(server.url, server.token) as context:
        yield context
