"""Requests to a server's REST routes, with failures turned into opwire's errors."""

import ipaddress
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import httpx
import msgspec

from opwire.runtime.local_token import local_server
from opwire.wire.errors import (
    AuthenticationError,
    ContextLostError,
    ServerUnreachableError,
    error_from,
)
from opwire.wire.messages import DEFAULT_PORT, MSGPACK, ErrorBody

Answer = TypeVar("Answer")

CONNECT_SECONDS = 5.0
# Longer than any wait that the client asks a server for.
SILENCE_SECONDS = 45.0


def parse_address(address: str) -> httpx.URL:
    """A server's URL from one with a scheme, or from "host" or "host:port"."""
    address = address.strip()
    with suppress(httpx.InvalidURL):
        if "://" not in address:
            url = httpx.URL(f"//{address}")
            url = url.copy_with(scheme="http", port=url.port or DEFAULT_PORT)
        else:
            url = httpx.URL(address)
        if url.scheme in ("http", "https") and url.host and not (url.userinfo or url.query):
            return url
    raise ValueError(f"the server's address is not usable; expected http://HOST:{DEFAULT_PORT}")


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class Rest:
    def __init__(self, address: str, token: str | None) -> None:
        self.url = parse_address(address)
        self.address = str(self.url).rstrip("/")
        token = token or os.environ.get("OPWIRE_TOKEN")
        if not token and (own := local_server(self.url.host, self.url.port)):
            # By its IP address: under "localhost", someone else may listen on the other one.
            self.url, token = self.url.copy_with(host=own[0]), own[1]
        self.token = (token or "").strip()
        if not (self.token.isascii() and self.token.isprintable()):
            raise AuthenticationError("the token has characters that no opwire token has")
        headers = {"accept": MSGPACK, "content-type": MSGPACK, "accept-encoding": "identity"}
        if self.token:
            headers["authorization"] = f"Bearer {self.token}"
        self._lock, self._users, self._closed = threading.RLock(), 0, False
        self._client = httpx.Client(
            base_url=self.url,
            headers=headers,
            timeout=httpx.Timeout(SILENCE_SECONDS, connect=CONNECT_SECONDS),
            # Well under the server's, or the two could close and reuse a connection at once.
            limits=httpx.Limits(max_connections=None, keepalive_expiry=20),
            # HTTP_PROXY has no exception for loopback, and would be sent the token.
            trust_env=not is_loopback(self.url.host),
            # Loading the certificates takes longer than all the rest of connecting.
            verify=self.url.scheme == "https",
        )

    def call(self, method: str, path: str, answer: type[Answer], **request: Any) -> Answer:
        with self.stream(method, path, **request) as response:
            try:
                return msgspec.msgpack.decode(response.read() or b"\xc0", type=answer)
            except msgspec.DecodeError:
                raise self._not_opwire(response) from None

    @contextmanager
    def stream(self, method: str, path: str, **request: Any) -> Iterator[httpx.Response]:
        try:
            with self._in_use(), self._client.stream(method, path, **request) as response:
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except httpx.RequestError as error:
            raise ServerUnreachableError(
                f"no opwire server answers at {self.address} ({error or type(error).__name__}). "
                "Start one there with `opwire serve`; to be reached from another machine it "
                "needs `--host 0.0.0.0`."
            ) from None

    def close(self) -> None:
        """Take no more requests. The connections close once those under way have ended."""
        with suppress(ContextLostError), self._in_use():
            self._closed = True

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._lock:
            if self._closed:
                raise ContextLostError("the context is closed")
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._closed and not self._users:
                    self._client.close()

    def _refusal(self, response: httpx.Response) -> Exception:
        try:
            failure = msgspec.msgpack.decode(response.read(), type=ErrorBody).error
        except msgspec.DecodeError:
            return self._not_opwire(response)
        return error_from(failure.code, failure.message)

    def _not_opwire(self, response: httpx.Response) -> Exception:
        return ServerUnreachableError(
            f"{self.address} answered with HTTP {response.status_code}, but not as an opwire "
            "server does. Check the address, or start a server there with `opwire serve`."
        )
