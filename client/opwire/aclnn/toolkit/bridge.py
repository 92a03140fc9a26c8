"""The process that the shim starts beside a C program, and that does the program's calls.

Each of the program's threads has a connection and a thread here, on which it asks and waits.
A second phase that is known to be acceptable is not waited for. It is posted to one socket that
all threads share, and all that was posted is done before any later request.
"""

import os
import select
import socket
import struct
import threading
import traceback
from contextlib import closing, suppress
from functools import lru_cache
from itertools import count
from typing import Any

from opwire.aclnn import constants as acl
from opwire.aclnn import status
from opwire.aclnn.device import DEVICES, STREAMS
from opwire.aclnn.executors import Call, check_workspace
from opwire.aclnn.memory import DEVICE_MEMORY
from opwire.aclnn.table import OPERATORS
from opwire.aclnn.toolkit.arguments import arguments_of
from opwire.aclnn.toolkit.channel import WORD, Channel
from opwire.aclnn.toolkit.runtime_calls import RUNTIME_CALLS, RuntimeCall
from opwire.aclnn.toolkit.sources import FIRST_PHASE, SECOND_PHASE, fingerprint
from opwire.array_api.tensor import Tensor
from opwire.wire.errors import ServerUnreachableError

# The descriptors on which the shim passes its two sockets.
_CONNECTIONS, _POSTS = 3, 4
_MOST_POSTED_BYTES = 2**16
# Wakes one waiting thread, not all. conda's Python lacks the name.
_EPOLLEXCLUSIVE = 1 << 28
_POLLING_TURNS = 30
_LAUNCH = struct.Struct("4q")
_OPERATORS = list(OPERATORS.values())
# The calls that report a posted call's failure: that of their stream, or that of any stream.
_STREAM_WAITS = {
    "aclrtSynchronizeStream",
    "aclrtSynchronizeStreamWithTimeout",
    "aclrtDestroyStream",
}
_OTHER_WAITS = {"aclrtSynchronizeDevice", "aclrtSynchronizeEvent", "aclrtMemcpy", "aclFinalize"}


@lru_cache(maxsize=2**15)
def _prepared(arguments: bytes, epoch: int) -> tuple[Call, list[Tensor]]:
    """With `epoch` in the key, what one thread prepares while another frees is not used again."""
    number, *words = memoryview(arguments).cast("q")
    call = Call(_OPERATORS[number], arguments_of(_OPERATORS[number], words))
    return call, call.tensors()


def _next_events(waiting: "select.epoll") -> list[tuple[int, int]]:
    """Requests come in bursts, and sleeping between two takes as long as answering one."""
    for _ in range(_POLLING_TURNS):
        if events := waiting.poll(0, 2):
            return events
        os.sched_yield()
    return waiting.poll(maxevents=2)


def _as_word(value: float) -> int:
    return value if isinstance(value, int) else int(WORD.unpack(struct.pack("d", value))[0])


def _message(function: str, reason: str) -> str:
    # The line that queued a call is one of this file's, which would tell the user nothing.
    return f"{function.removeprefix('opw_')}: " + reason.partition("\n  queued at")[0]


class Bridge:
    def __init__(self, posts: socket.socket, is_current: bool) -> None:
        self._posts = posts
        self._is_current = is_current
        self._unread = b""
        self._posts_lock = threading.Lock()
        # It grows whenever a call that was accepted might now be refused.
        self._epochs = count(1)
        self._epoch = 0
        # The first of each stream's posted calls to fail, until a call that waits reports it.
        self._failures: dict[int, Exception] = {}
        DEVICE_MEMORY.watchers.append(self._forget)
        STREAMS.watchers.append(self._forget)

    def serve(self, connection: socket.socket) -> None:
        """While it is not asked anything, a thread takes posts, which saves waking another."""
        own = connection.fileno()
        channel, waiting = Channel(connection), select.epoll()
        with closing(channel), waiting, suppress(EOFError, ConnectionError):
            waiting.register(own, select.EPOLLIN)
            waiting.register(self._posts, select.EPOLLIN | _EPOLLEXCLUSIVE)
            while True:
                is_asked = own in dict(_next_events(waiting))
                if not self._drain():
                    return
                if is_asked:
                    code, first, second, message = self._answer(channel.request())
                    channel.answer(code, self._epoch, first, second, message)

    def _forget(self) -> None:
        self._epoch = next(self._epochs)
        _prepared.cache_clear()

    def _second_phase(self, request: bytes) -> None:
        _, workspace, size, stream = _LAUNCH.unpack_from(request)
        arguments = request[_LAUNCH.size :]
        if size:
            check_workspace(workspace, size)
        call, _ = _prepared(arguments, self._epoch)
        try:
            call.queue(stream, lambda: _prepared(arguments, self._epoch)[1])
        except ServerUnreachableError as error:
            # Or each of the calls that were posted behind this one would retry for as long again.
            if call.context is not None:
                call.context.batcher.close(str(error))
            raise

    def _drain(self) -> bool:
        """Do what has been posted. False once the program has ended."""
        with self._posts_lock, suppress(BlockingIOError):
            while arrived := self._posts.recv(_MOST_POSTED_BYTES, socket.MSG_DONTWAIT):
                data, at = self._unread + arrived, 0
                while (start := at + WORD.size) <= len(data):
                    if (end := start + WORD.unpack_from(data, at)[0]) > len(data):
                        break
                    at = end
                    try:
                        self._second_phase(data[start:end])
                    except Exception as error:
                        self._failures.setdefault(_LAUNCH.unpack_from(data, start)[-1], error)
                        self._forget()
                self._unread = data[at:]
                # So all that was posted before is done. Other threads may go on posting for ever.
                if len(arrived) < _MOST_POSTED_BYTES:
                    return True
            return False
        return True

    def _answer(self, request: bytes) -> tuple[int, int, int, str]:
        """The status, two values and a message."""
        (function,) = WORD.unpack_from(request)
        if not self._is_current:
            message = "another version of opwire made this toolkit; run `opwire toolkit` again"
            return acl.ACL_ERROR_INTERNAL_ERROR, 0, 0, message
        try:
            if function >= 0:
                return self._runtime_call(RUNTIME_CALLS[function], request)
            return self._phase(function, request)
        except (EOFError, ConnectionError):
            raise
        except Exception as error:  # the program must not be left waiting
            traceback.print_exc()
            code = acl.ACL_ERROR_INTERNAL_ERROR if function >= 0 else acl.ACLNN_ERR_INNER
            return code, 0, 0, f"a fault in opwire: {error!r}"

    def _runtime_call(self, call: RuntimeCall, request: bytes) -> tuple[int, int, int, str]:
        arguments = call.words.unpack_from(request, WORD.size)
        returned: Any = call.function(*arguments)
        *values, code = returned if isinstance(returned, tuple) else (returned,)
        # It is taken even if the call has failed itself, or a later call would report it again.
        error = self._take_failure(call.name, arguments) if self._failures else None
        if code:
            return code, 0, 0, _message(call.name, status.aclGetRecentErrMsg().partition(": ")[2])
        if error:
            return status.runtime_status(error), 0, 0, _message(call.name, str(error))
        first, second, *_ = *map(_as_word, values), 0, 0
        return code, first, second, ""

    def _take_failure(self, function: str, arguments: tuple[int, ...]) -> Exception | None:
        if function in _STREAM_WAITS:
            return self._failures.pop(arguments[0], None)
        if function in _OTHER_WAITS:
            return self._failures.pop(next(iter(list(self._failures)), 0), None)
        return None

    def _phase(self, phase: int, request: bytes) -> tuple[int, int, int, str]:
        """The values are a number for the call's device, and the epoch in which it was accepted."""
        epoch, device = self._epoch, 0
        start = _LAUNCH.size if phase == SECOND_PHASE else WORD.size
        try:
            if phase == SECOND_PHASE:
                self._second_phase(request)
            else:
                device = id(_prepared(request[start:], epoch)[0].context)
        except status.REPORTED as error:
            name = _OPERATORS[WORD.unpack_from(request, start)[0]].name
            name += "GetWorkspaceSize" if phase == FIRST_PHASE else ""
            return status.operator_status(error), 0, 0, _message(name, status.reason_of(error))
        return acl.ACLNN_SUCCESS, device, epoch, ""


def main(toolkit_fingerprint: str) -> None:
    # The program's own files and pipes must close when it closes them.
    os.closerange(_POSTS + 1, os.sysconf("SC_OPEN_MAX"))
    DEVICES.shares_null_stream = True
    bridge = Bridge(socket.socket(fileno=_POSTS), toolkit_fingerprint == fingerprint())
    with socket.socket(fileno=_CONNECTIONS) as connections:
        while descriptors := socket.recv_fds(connections, 1, 1)[1]:
            connection = socket.socket(fileno=descriptors[0])
            threading.Thread(target=bridge.serve, args=(connection,), daemon=True).start()
