"""Downloads that are read from the socket straight into their result, which httpx cannot do."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.request import getproxies

from opwire.runtime.network.rest import (
    CONNECT_SECONDS,
    KEEPALIVE_SECONDS,
    SILENCE_SECONDS,
    Rest,
    is_loopback,
)
from opwire.runtime.transport import Landing
from opwire.wire.pieces import PIECE_BYTES

_MOST_CONNECTIONS = 4


class DirectDownloads:
    """Only ever a first attempt. What it leaves undone goes by `Rest`, which explains failures."""

    def __init__(self, rest: Rest) -> None:
        self._rest = rest
        by_proxy = not is_loopback(rest.url.host) and getproxies().keys() & {rest.url.scheme, "all"}
        count = 0 if by_proxy else _MOST_CONNECTIONS
        # Each with the time of its last use.
        self._idle = [(self._connection(), 0.0) for _ in range(count)]
        self._closed = False

    @contextmanager
    def asking(self, path: str) -> Iterator[Callable[[Landing], None]]:
        """Send the request now, and yield a function that reads the answer."""
        try:
            connection, used_at = self._idle.pop()
        except IndexError:
            yield lambda _: None
            return
        if time.monotonic() - used_at > KEEPALIVE_SECONDS:
            connection.close()
        whole = False

        def read(landing: Landing) -> None:
            nonlocal whole
            with suppress(OSError, HTTPException), connection.getresponse() as response:
                if response.status != HTTPStatus.OK:
                    return
                while landing.room:
                    if not (count := response.readinto(landing.room[:PIECE_BYTES])):
                        return
                    landing.advance(count)
                whole = response.isclosed()

        try:
            try:
                self._ask(connection, path)
            except (OSError, HTTPException):
                connection.close()
            yield read
        finally:
            if self._closed or not whole:
                connection.close()
                connection = self._connection()  # Ctrl-C may have left half a request in the old
            self._idle.append((connection, time.monotonic()))

    def close(self) -> None:
        self._closed = True
        with suppress(IndexError):
            while True:
                self._idle.pop()[0].close()

    def _ask(self, connection: HTTPConnection, path: str) -> None:
        if connection.sock is None:
            connection.connect()
            connection.sock.settimeout(SILENCE_SECONDS)  # type: ignore[attr-defined]
        target = self._rest.url.raw_path.decode().rstrip("/") + path
        connection.request("GET", target, headers={"authorization": f"Bearer {self._rest.token}"})

    def _connection(self) -> HTTPConnection:
        url, tls = self._rest.url, self._rest.tls
        host = url.raw_host.decode()
        if tls is None:
            return HTTPConnection(host, self._rest.port, CONNECT_SECONDS)
        return HTTPSConnection(host, self._rest.port, timeout=CONNECT_SECONDS, context=tls)
