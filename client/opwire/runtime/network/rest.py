"""Requests to a server's REST routes, with failures turned into opwire's errors."""

import ipaddress
import math
import os
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import httpx
import msgspec

from opwire.runtime.network.errands import run_aside, while_wanted
from opwire.runtime.network.local_token import local_server
from opwire.runtime.network.retry import Backoff
from opwire.wire.errors import (
    AuthenticationError,
    ContextLostError,
    NotFoundError,
    ServerUnreachableError,
    error_from,
)
from opwire.wire.messages import DEFAULT_PORT, MSGPACK, ContextInfo, ErrorBody
from opwire.wire.processes import own_process

Answer = TypeVar("Answer")

CONNECT_SECONDS = 5.0
# Longer than any wait that the client asks a server for.
SILENCE_SECONDS = 20.0
# Well under the server's, or the two could close and reuse a connection at once.
KEEPALIVE_SECONDS = 20.0
# A pool's proxy has noticed by then that a node has died or is drained.
_SETTLING_SECONDS = 3.0
# For a request whose caller has another way to tell that the server is still there.
WATCHED_TIMEOUT = httpx.Timeout(3600, connect=CONNECT_SECONDS)


class Watch(NamedTuple):
    """How to ask the server for how many seconds none of a request's bytes has arrived.

    The sender cannot tell by itself: sockets, tunnels and proxies on the way hold megabytes.
    """

    silence: Callable[[], float]
    every: float

    def seconds_silent(self) -> float:
        try:
            return self.silence()
        except (ServerUnreachableError, NotFoundError):
            return math.inf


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


def _tls_context(ca: str | os.PathLike[str] | None) -> ssl.SSLContext:
    if not (ca := ca or os.environ.get("OPWIRE_CA")):
        return httpx.create_ssl_context()
    try:
        return ssl.create_default_context(cafile=Path(ca).expanduser())
    except OSError as error:
        raise ValueError(f"ca is {ca}, which is not a readable PEM file: {error}") from None


class Rest:
    def __init__(
        self, address: str, token: str | None, ca: str | os.PathLike[str] | None = None
    ) -> None:
        self.url = parse_address(address)
        self.address = str(self.url).rstrip("/")
        self.port = self.url.port or (443 if self.url.scheme == "https" else 80)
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
        # Only if it is needed: loading certificates takes longer than all the rest of connecting.
        self.tls = _tls_context(ca) if self.url.scheme == "https" else None
        if ca is not None and self.tls is None:
            raise ValueError(f"ca is given, but {self.address} does not start with https://")
        self._lock, self._users, self._closed = threading.RLock(), 0, False
        self._client = httpx.Client(
            base_url=self.url,
            headers=headers,
            timeout=httpx.Timeout(SILENCE_SECONDS, connect=CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=KEEPALIVE_SECONDS),
            # HTTP_PROXY has no exception for loopback, and would be sent the token.
            trust_env=not is_loopback(self.url.host),
            verify=self.tls or False,
        )

    def call(
        self,
        method: str,
        path: str,
        answer: type[Answer],
        watch: Watch | None = None,
        **request: Any,
    ) -> Answer:
        """With `watch`, the request may take any time so long as its bytes keep moving."""
        alive_at = time.monotonic()

        def ask() -> Answer:
            nonlocal alive_at
            with self.stream(method, path, **request) as response:
                pieces = []
                for piece in while_wanted(response.iter_bytes()):
                    pieces.append(piece)
                    alive_at = time.monotonic()
                try:
                    return msgspec.msgpack.decode(b"".join(pieces) or b"\xc0", type=answer)
                except msgspec.DecodeError:
                    raise self._not_opwire(response) from None

        def require_life(watch: Watch) -> None:
            nonlocal alive_at
            silence = watch.seconds_silent()
            alive_at = max(alive_at, time.monotonic() - silence)
            if time.monotonic() - alive_at > SILENCE_SECONDS:
                raise self._unreachable(f"no byte got through for {SILENCE_SECONDS:g} seconds")

        if watch is not None:
            request["timeout"] = WATCHED_TIMEOUT
            return run_aside(ask, partial(require_life, watch), watch.every)
        return run_aside(ask) if threading.current_thread() is threading.main_thread() else ask()

    def persist(self, method: str, path: str, answer: type[Answer], **request: Any) -> Answer:
        """`call`, again and again for a while if need be. The request must be safe to repeat."""
        return Backoff().persist(partial(self.call, method, path, answer, **request))

    def open_context(self, opening: bytes) -> ContextInfo:
        deadline = time.monotonic() + _SETTLING_SECONDS
        while True:
            try:
                return self.call(
                    "POST", "/v1/contexts", ContextInfo, content=opening, headers=own_process()
                )
            except ServerUnreachableError as error:
                if not error.may_pass or time.monotonic() > deadline:
                    raise
            time.sleep(_SETTLING_SECONDS / 10)

    @contextmanager
    def stream(self, method: str, path: str, **request: Any) -> Iterator[httpx.Response]:
        """Not for the main thread: Ctrl-C inside httpx can leave it waiting for its own lock."""
        try:
            with self._in_use(), self._client.stream(method, path, **request) as response:
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except httpx.RequestError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise AuthenticationError(
                    f"the certificate of {self.address} is not trusted ({error}); give its "
                    "authority's PEM file to connect(ca=...) or in OPWIRE_CA"
                ) from None
            raise self._unreachable(str(error) or type(error).__name__) from None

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

    def _unreachable(self, cause: str) -> ServerUnreachableError:
        return ServerUnreachableError(
            f"no opwire server answers at {self.address} ({cause}). "
            "Start one there with `opwire serve`; to be reached from another machine it "
            "needs `--host 0.0.0.0`. One that has a certificate answers only at https://."
        )

    def _refusal(self, response: httpx.Response) -> Exception:
        # A pool's proxy writes its own refusals in JSON, whatever was asked for.
        is_json = response.headers.get("content-type") == "application/json"
        decode = msgspec.json.decode if is_json else msgspec.msgpack.decode
        try:
            failure = decode(response.read(), type=ErrorBody).error
        except msgspec.DecodeError:
            return self._not_opwire(response)
        error = error_from(failure.code, failure.message)
        if isinstance(error, ServerUnreachableError):
            error.may_pass = "retry-after" in response.headers
        return error

    def _not_opwire(self, response: httpx.Response) -> Exception:
        return ServerUnreachableError(
            f"{self.address} answered with HTTP {response.status_code}, but not as an opwire "
            "server does. Check the address, or start a server there with `opwire serve`."
        )
