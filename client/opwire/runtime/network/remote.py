"""The transport to a server: batches by WebSocket, bulk bytes by shared memory, or all by REST."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import NoneType
from typing import Any

import msgspec

from opwire.runtime.known_copies import KnownCopies
from opwire.runtime.network.downloads import DirectDownloads
from opwire.runtime.network.errands import run_aside, while_wanted
from opwire.runtime.network.rest import SILENCE_SECONDS, WATCHED_TIMEOUT, Answer, Rest, Watch
from opwire.runtime.network.retry import Backoff
from opwire.runtime.network.shared_memory import SharedMemory, is_wanted
from opwire.runtime.network.websocket import WebSocket
from opwire.runtime.transport import Landing, Ledger, Ticket
from opwire.wire.errors import (
    BusyError,
    LimitError,
    NotFoundError,
    NotKeptError,
    OpwireError,
    ServerUnreachableError,
)
from opwire.wire.messages import (
    PROTOCOL_VERSION,
    Found,
    KeptList,
    Lookup,
    MemoryStats,
    OpenContext,
    Publish,
    Published,
    PublishedList,
    Replies,
    Reply,
    Share,
    Silence,
    Status,
    UploadState,
    encode,
)

_decode_reply = msgspec.msgpack.Decoder(Reply).decode

# How long a POST waits for its own reply. Other threads cannot send meanwhile.
_POST_WAIT_SECONDS = 0.02
_REOPEN_SECONDS = 5.0
_CLOSE_SECONDS = 2.0
# How long a download that is asked for early may wait at the server for its read.
_EARLY_SECONDS = 15
# After this long with no word on the socket, REST is asked whether all is well.
_DOUBT_SECONDS = 4.0


class RemoteTransport:
    """Batch numbers span both routes, so whatever a broken one may have lost is sent again."""

    def __init__(
        self,
        address: str,
        token: str | None,
        route: str,
        lease: float | None,
        ca: str | os.PathLike[str] | None,
        shared_memory: bool | None,
    ) -> None:
        if route not in ("auto", "websocket", "rest"):
            raise ValueError(f"transport is {route!r}; expected 'auto', 'websocket' or 'rest'")
        shared_memory = is_wanted(shared_memory)
        self.ledger = Ledger()
        self._rest = Rest(address, token, ca)
        self.address = self._rest.address
        self._socket: WebSocket | None = None
        self._sending = threading.RLock()
        self._reading = threading.RLock()
        self._read_ended = threading.Condition(self._reading)
        self._has_reader = False
        self._followers = 0
        self._closing = threading.RLock()
        self._closed = False
        # When the socket last showed that it works, or began to be waited on.
        self._trusted_at = 0.0
        try:
            opening = encode(OpenContext(PROTOCOL_VERSION, None if lease is None else float(lease)))
            self.info = self._rest.open_context(opening)
        except BaseException:
            self._rest.close()
            raise
        self._path = f"/v1/contexts/{self.info.id}"
        self._direct = DirectDownloads(self._rest)
        self._shared = SharedMemory(
            self.info.ring if shared_memory else "", self._rest.port, self._rest.token, self.info.id
        )
        if self.info.kept is not None and not self._shared.is_offered():
            self.ledger.copies = KnownCopies(self.info.kept)
        self._reopen_at = float("inf")
        # Heartbeats wait behind a batch that is held up, so such waits end well within the lease.
        self._doubt_seconds = min(_DOUBT_SECONDS, self.info.lease / 4)
        self._stall_seconds = min(SILENCE_SECONDS, self.info.lease / 3)
        if route != "rest" and not self._open_socket() and route == "websocket":
            self.close()
            raise ServerUnreachableError(f"{self.address} answers, but not to a WebSocket")

    @property
    def uses_websocket(self) -> bool:
        return self._socket is not None

    def send(self, ticket: Ticket) -> None:
        with self._sending:
            if self._socket is not None and self.ledger.sent == ticket.number:
                self._send_by_socket(self._socket, ticket)
            if self.ledger.sent <= ticket.number:
                self._catch_up()

    def receive(self, ticket: Ticket, timeout: float) -> None:
        socket = self._socket
        if socket is not None and self.ledger.sent > ticket.number:
            self._receive_by_socket(socket, ticket, min(timeout, self._doubt_seconds))
            if ticket.reply is None and time.monotonic() - self._trusted_at > self._doubt_seconds:
                self._check_socket(socket, ticket)
            return
        with self._sending:
            self._catch_up()
        if ticket.reply is None and self._socket is None:
            self._exchange("GET", f"/batches/{ticket.number}", timeout)

    def is_near(self) -> bool:
        return self._shared.is_ready()

    def upload(self, handle: int, size: int, pieces: Callable[[int], Iterable[memoryview]]) -> None:
        if self._shared.upload(handle, pieces(0)):
            return
        path, start, backoff = f"{self._path}/uploads/{handle}", 0, Backoff()
        copies, arrived = self.ledger.copies, 0
        keep = {"keep": True} if copies and copies.is_worthwhile else {}

        def silence() -> float:
            nonlocal arrived
            before, arrived = arrived, self._rest.call("GET", path, UploadState).received
            return 0 if arrived > before else math.inf

        while start < size:
            headers = {
                "content-length": f"{size - start}",
                "content-type": "application/octet-stream",
            }
            try:
                start = self._rest.call(
                    "PUT",
                    path,
                    UploadState,
                    Watch(silence, self._doubt_seconds),
                    params={"offset": start, **keep},
                    headers=headers,
                    content=while_wanted(pieces(start)),
                ).received
            except (ServerUnreachableError, BusyError, LimitError) as error:  # the last, if stalled
                before, start = start, self._rest.persist("GET", path, UploadState).received
                if start > before:
                    backoff.renew()
                backoff.pause_or_raise(error)

    @contextmanager
    def download(self, handle: int, size: int) -> Iterator[Callable[[Landing], None]]:
        path = f"{self._path}/downloads/{handle}"

        def fill(first_attempt: Callable[[Landing], None], landing: Landing) -> None:
            first_attempt(landing)
            if landing.room:
                run_aside(partial(self._finish_download, path, landing))

        if self.is_near():
            yield partial(fill, partial(self._shared.download, handle))
        else:
            with self._direct.asking(f"{path}?timeout={_EARLY_SECONDS}") as read:
                yield partial(fill, read)

    def memory_stats(self) -> MemoryStats:
        return self._rest.persist("GET", self._path, MemoryStats)

    def reset_peak(self) -> None:
        self._rest.persist("DELETE", f"{self._path}/peak", MemoryStats)

    def status(self) -> Status:
        return self._rest.persist("GET", "/v1/status", Status)

    def publish(self, request: Publish) -> None:
        self._ask_of_disk("/publish", request, Published)

    def lookup(self, request: Lookup) -> Found:
        return self._ask_of_disk("/lookup", request, Found)

    def share(self, request: Share) -> None:
        self._rest.persist("POST", f"{self._path}/share", NoneType, content=encode(request))

    def list_published(self) -> list[Published]:
        return self._rest.persist("GET", "/v1/published", PublishedList).published

    def unpublish(self, name: str) -> None:
        try:
            self._rest.call("DELETE", "/v1/published", NoneType, params={"name": name})
        except (ServerUnreachableError, BusyError):
            with suppress(NotFoundError):  # only the first attempt's answer was lost
                self._rest.persist("DELETE", "/v1/published", NoneType, params={"name": name})

    def close(self) -> None:
        # Held throughout, so that a program does not exit half-way through another thread's close.
        with self._closing:
            if self._closed:
                return
            self._closed = True
            with suppress(OpwireError):  # the lease frees what a lost request does not
                self._rest.call("DELETE", self._path, NoneType, timeout=_CLOSE_SECONDS)
            if socket := self._socket:
                socket.close()
            self._shared.close()
            self._direct.close()
            self._rest.close()

    def _finish_download(self, path: str, landing: Landing) -> None:
        def attempt() -> None:
            with self._rest.stream("GET", path, params={"offset": landing.filled}) as response:
                for piece in while_wanted(response.iter_raw()):
                    landing.write(piece)
                    backoff.renew()

        backoff = Backoff()
        backoff.persist(attempt)

    def _ask_of_disk(self, path: str, request: Publish | Lookup, kind: type[Answer]) -> Answer:
        """Wait for as long as the server shows, on another connection, that it is still there."""
        # It says nothing while it writes or reads a file, which may be huge.
        options = {"content": encode(request), "timeout": WATCHED_TIMEOUT}
        ask = partial(self._rest.persist, "POST", self._path + path, kind, **options)
        return run_aside(ask, self.status, _DOUBT_SECONDS)

    def _catch_up(self) -> None:
        if self._socket is None and time.monotonic() >= self._reopen_at and not self._closed:
            self._open_socket()
        while unsent := self.ledger.unsent():
            ticket = unsent[0]
            if self._socket is not None:
                self._send_by_socket(self._socket, ticket)
            elif encoded := ticket.encoded:
                timeout = _POST_WAIT_SECONDS if ticket.urgent else 0
                try:
                    self._exchange("POST", "/batches", timeout, encoded)
                    self.ledger.sent = ticket.number + 1
                except NotKeptError:
                    self._make_good_a_miss()

    def _exchange(self, method: str, path: str, timeout: float, body: bytes | None = None) -> None:
        request: dict[str, Any] = {"params": {"timeout": timeout}, "content": body}
        if body is not None:
            request["watch"] = self._batch_watch()
        for reply in self._rest.persist(method, self._path + path, Replies, **request).replies:
            self.ledger.deliver(reply)

    def _batch_watch(self) -> Watch:
        """Its questions also renew the lease, while heartbeats wait behind a slow batch."""
        return Watch(
            lambda: self._rest.call("GET", f"{self._path}/silence", Silence).seconds,
            self._doubt_seconds,
        )

    def _is_arriving(self) -> bool:
        return self._batch_watch().seconds_silent() < self._doubt_seconds

    def _make_good_a_miss(self) -> None:
        """The server lacks a copy. It has refused that batch, and so all that came after it."""
        assert self.ledger.copies is not None
        self.ledger.copies.note_miss()
        self.ledger.put_bytes_back()
        with suppress(OpwireError):
            kept = self._rest.call("GET", f"{self._path}/kept", KeptList)
            self.ledger.copies.adopt(kept.prefixes)

    def _check_socket(self, socket: WebSocket, ticket: Ticket) -> None:
        """Drop a socket that has swallowed the batch or its reply without closing."""
        self._trusted_at = time.monotonic()
        try:
            self._exchange("GET", f"/batches/{ticket.number}", 0)
            is_working = ticket.reply is None
        except NotFoundError:
            is_working = self._is_arriving()
        if not is_working:
            self._drop_socket(socket)

    def _open_socket(self) -> bool:
        url = self._rest.url
        try:
            path = f"{url.path.rstrip('/')}{self._path}/socket"
            self._socket = WebSocket(
                url.copy_with(path=path), self._rest.token, self._rest.tls, self._stall_seconds
            )
        except OSError:
            self._reopen_at = max(self._reopen_at, time.monotonic() + _REOPEN_SECONDS)
            return False
        # A socket carries the replies of the batches that were sent on it.
        self.ledger.sent = 0
        return True

    def _drop_socket(self, socket: WebSocket, *, at_fault: bool = True) -> None:
        socket.close()
        with self._sending:
            if self._socket is socket:
                self._socket, self.ledger.sent = None, 0
                self._reopen_at = time.monotonic() + _REOPEN_SECONDS * at_fault

    def _send_by_socket(self, socket: WebSocket, ticket: Ticket) -> None:
        try:
            if encoded := ticket.encoded:
                socket.send(encoded, self._is_arriving)
        except BaseException as error:  # Ctrl-C too may have left half a frame
            self._drop_socket(socket)
            if not isinstance(error, OSError):
                raise
        else:
            self.ledger.sent = ticket.number + 1
            if len(self.ledger.unanswered) == 1:
                self._trusted_at = time.monotonic()

    def _receive_by_socket(self, socket: WebSocket, ticket: Ticket, timeout: float) -> None:
        """One waiting thread reads for all of them, and wakes the others as replies come."""
        deadline = time.monotonic() + timeout
        while ticket.reply is None and socket is self._socket:
            reads = False
            try:
                with self._reading:
                    if not self._has_reader:
                        reads = self._has_reader = True
                    elif ticket.reply is None:
                        self._followers += 1
                        if not self._read_ended.wait(timeout):
                            return
                if reads and ticket.reply is None:
                    if not socket.readable(timeout):
                        return
                    self._read(socket)
            finally:
                if reads:
                    with self._reading:
                        self._has_reader = False
                        if self._followers:
                            self._read_ended.notify_all()
                            self._followers = 0
            timeout = max(deadline - time.monotonic(), 0)

    def _read(self, socket: WebSocket) -> None:
        try:
            for message in socket.read():
                reply = _decode_reply(message)
                if reply.refused and reply.error and reply.error.code == NotKeptError.code:
                    break
                self.ledger.deliver(reply)
            else:
                self._trusted_at = time.monotonic()
                return
            socket.close()  # with the refusals of the later batches in it
        except OSError:
            self._drop_socket(socket)
            return
        except BaseException:
            # Ctrl-C may have lost a reply. Dropping the socket would wait for another's sending,
            # so that is left to its next user.
            socket.close()
            raise
        self._make_good_a_miss()
        self._drop_socket(socket, at_fault=False)
