"""Runs collectives in the background, so that a rank computes while it waits for the others."""

import atexit
import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from opwire.runtime.context import Context, choose_stream
from opwire.runtime.current import using

_is_completed = dist.Work.is_completed
_THREAD_NAME = "opwire-collectives"
_EXIT_SECONDS = 2.0


class Work(dist.Work):
    """It is complete once its writes are queued on the stream from which it was called."""

    def __init__(self, outputs: list[torch.Tensor]) -> None:
        super().__init__()
        self._outputs = outputs
        self._error: BaseException | None = None
        self._done = done = threading.Event()
        self._outcome: Any = torch.futures.Future()
        # C++ takes `set_exception` for a result. It only sees an error that a callback raises.
        self._future = self._outcome.then(torch.futures.Future.wait)
        # `is_completed` asks the future, so that ends first. Later callbacks may call `wait`.
        self._future.add_done_callback(lambda _: done.set())

    def run(self, call: Callable[[], None]) -> None:
        try:
            call()
        except Exception as error:
            self._error = error
            self._outcome.set_exception(RuntimeError(f"{type(error).__name__}: {error}"))
        else:
            self._outcome.set_result(self._outputs)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if not self._done.wait(timeout.total_seconds() or None):
            raise dist.DistBackendError(f"the operation did not finish within {timeout}")
        if self._error is not None:
            raise self._error
        return True

    def get_future(self) -> Any:
        return self._future

    def for_pytorch(self) -> Any:
        """C++ keeps a Python `Work` alive only if a Python process group returned it."""
        group = _Returning(0, 1)  # type: ignore[call-arg]
        group.work = self
        return dist.ProcessGroup.barrier(group, dist.BarrierOptions()).boxed()


class _Returning(dist.ProcessGroup):
    work: Work

    def barrier(self, *_: Any, **__: Any) -> Work:
        return self.work


def is_completed(work: Any) -> bool:
    """`Work.is_completed`. What `for_pytorch` returns passes on only `wait` and `get_future`."""
    try:
        return bool(_is_completed(work) or work.get_future().done())
    except RuntimeError:  # some of Gloo's have no future
        return False


class _Serving(threading.local):
    line: deque[Callable[[], None]] | None = None


_serving = _Serving()


class Lines:
    """Queues of calls, each with a thread for as long as it is not empty.

    The threads are daemons, so that a rank that fails can exit, and the others then hear of it.
    """

    def __init__(self) -> None:
        self._lines: dict[Hashable, deque[Callable[[], None]]] = {}
        self._lock = threading.Lock()

    def run(self, key: Hashable, context: Context, call: Callable[[], None], work: Work) -> None:
        caller = contextvars.copy_context()
        caller.run(choose_stream, context, context.stream_number())

        def task() -> None:
            with using(context):
                work.run(call)

        with self._lock:
            line = self._lines.get(key)
            if line is None:
                line = self._lines[key] = deque([partial(caller.run, task)])
                options: dict[str, Any] = {"name": _THREAD_NAME, "daemon": True}
                threading.Thread(target=self._serve, args=(key, line), **options).start()
                return
            if line is not _serving.line:
                line.append(partial(caller.run, task))
                return
        caller.run(task)  # a future's callback has called, and may wait

    def _serve(self, key: Hashable, line: deque[Callable[[], None]]) -> None:
        _serving.line = line
        while True:
            line.popleft()()
            with self._lock:
                if not line:
                    del self._lines[key]
                    return


@atexit.register
def _let_threads_end() -> None:
    """One that is still in PyTorch's C++ when Python shuts down would abort the process."""
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join(max(deadline - time.monotonic(), 0))
