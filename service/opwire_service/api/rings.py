"""Serves bulk bytes through shared memory to clients of the server's own user and host."""

import asyncio
import ctypes
import fcntl
import os
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from opwire.wire import ring
from opwire.wire.errors import OpwireError
from opwire.wire.ring import Ring
from opwire_service.api.codec import decode
from opwire_service.directory import Directory
from opwire_service.engine.tenancy import Tenancy

# For the whole server. Further clients use the network.
MAX_RINGS = 16
_GREETING_BYTES = 64 * 1024
_PAUSE_SECONDS = 0.1

# A Python built for an old C library, as conda's are, lacks `os.memfd_create` and these names.
_LIBC = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 1, 2, 4


class Rings:
    """Each ring belongs to one context, and has a thread, so that its copies hold up no one."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._spare = threading.Semaphore(MAX_RINGS)
        self._name: str | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def name(self, port: int) -> str:
        """What clients find the rings by, or "" if there are none. The first call starts them."""
        if self._name is None:
            self._name = ""
            if ring.AVAILABLE and hasattr(_LIBC, "memfd_create"):
                with suppress(OSError):
                    self._name = self._listen(port)
        return self._name

    def _listen(self, port: int) -> str:
        name = secrets.token_hex(16)
        with ExitStack() as on_failure:
            listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            on_failure.enter_context(listener)
            listener.bind(ring.address_of(name, port))
            listener.listen()
            listener.setblocking(False)
            on_failure.pop_all()
        self._tasks.add(asyncio.create_task(self._accept(listener)))
        return name

    async def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        with listener:
            while True:
                try:
                    peer, _ = await loop.sock_accept(listener)
                except OSError:  # out of descriptors, for now
                    await asyncio.sleep(_PAUSE_SECONDS)
                    continue
                self._tasks.add(task := asyncio.create_task(self._greet(peer)))
                task.add_done_callback(self._tasks.discard)

    async def _greet(self, peer: socket.socket) -> None:
        with suppress(OSError, OpwireError), ExitStack() as cleanup:
            cleanup.enter_context(peer)
            ring.require_own_user(peer)
            async with asyncio.timeout(ring.SILENCE_SECONDS):
                greeting = await asyncio.get_running_loop().sock_recv(peer, _GREETING_BYTES)
            token, context = decode(greeting, tuple[str, str], msgpack=True)
            if (tenancy := self._directory.authenticate(token)) is None:
                return
            tenancy.find(context)
            if self._spare.acquire(blocking=False):
                cleanup.callback(self._spare.release)
                work = (peer, tenancy, context, cleanup.pop_all())
                threading.Thread(target=_serve, args=work, name="opwire-ring", daemon=True).start()


def _serve(peer: socket.socket, tenancy: Tenancy, context: str, cleanup: ExitStack) -> None:
    """On any refusal the ring just ends. The client then asks by REST, which tells it why."""
    with suppress(OSError, OpwireError), cleanup:
        peer.settimeout(ring.SILENCE_SECONDS)
        shared = _share(peer)
        while True:
            is_upload, handle = shared.next_message(ring.REQUEST)
            if is_upload:
                _take(shared, tenancy, context, handle)
            else:
                shared.send(_pieces(tenancy, context, handle))


def _share(peer: socket.socket) -> Ring:
    """Memory with no name, which ends with its last user, is all there, and cannot shrink."""
    descriptor = _LIBC.memfd_create(b"opwire-ring", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "cannot create shared memory")
    try:
        os.fchmod(descriptor, 0o600)
        os.posix_fallocate(descriptor, 0, ring.RING_BYTES)
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)
        shared = Ring(peer, descriptor)
        socket.send_fds(peer, [b"\0"], [descriptor])
    finally:
        os.close(descriptor)
    return shared


def _take(shared: Ring, tenancy: Tenancy, context: str, handle: int) -> None:
    offset = 0
    for piece in shared.receive():
        # Looked up each time, so that a stalled upload holds no memory once it is freed.
        tenancy.find(context).context.registry.upload(handle).write(offset, piece)
        offset += len(piece)


def _pieces(tenancy: Tenancy, context: str, handle: int) -> Iterator[memoryview]:
    for piece in tenancy.find(context).context.registry.download(handle).pieces(0):
        yield piece
        tenancy.find(context).context.registry.download(handle)  # raises once it is freed
