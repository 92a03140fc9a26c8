"""Python threads that share a kernel's calls of NumPy or LAPACK with the thread that runs it.

They are daemons, unlike an executor's, so that a call which cannot be cut never delays an exit.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import Context, copy_context
from queue import SimpleQueue
from typing import TypeVar

from opwire_kernels.cancellation import Flag, check, current_flag
from opwire_kernels.cpu.native import THREADS
from opwire_kernels.priority import lower_priority

# More would only queue for the GIL.
WORKERS = min(THREADS, 8)

Item = TypeVar("Item")

_requests: SimpleQueue[tuple[Future[None], Context, Callable[[], None]]] = SimpleQueue()
# Each helper, with the flag of the kernel that it is serving. One that is removed ends.
_serving: dict[threading.Thread, Flag | None] = {}
_lock = threading.Lock()


def _serve(future: Future[None], context: Context, work: Callable[[], None]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    helper = threading.current_thread()
    _serving[helper] = context.get(current_flag)
    try:
        context.run(work)
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(None)
    with _lock:
        if helper in _serving:
            _serving[helper] = None


def _help() -> None:
    with _lock:  # until its starter has listed it
        helper = threading.current_thread()
    while helper in _serving:
        _serve(*_requests.get())


def _start_helpers() -> None:
    with _lock, suppress(RuntimeError):  # there are no threads to be had once Python is exiting
        while len(_serving) < WORKERS - 1:
            helper = threading.Thread(target=_help, name="opwire-pieces", daemon=True)
            helper.start()
            _serving[helper] = None


def abandon(flag: Flag) -> None:
    """Leave those that serve `flag` to it, at the lowest priority. Later kernels get new ones."""
    with _lock:
        for helper in [helper for helper, served in _serving.items() if served is flag]:
            lower_priority(helper)
            del _serving[helper]


def for_each(items: Iterator[Item], function: Callable[[Item], object]) -> None:
    """Call `function` on several threads. `items` is a built-in iterator, which they can share.

    It waits for no helper that is busy with another kernel.
    """

    def work() -> None:
        for item in items:
            check()
            function(item)

    check()  # a thread that has been abandoned would hand its priority on to new helpers
    if len(_serving) < WORKERS - 1:
        _start_helpers()
    helping: list[Future[None]] = [Future() for _ in range(len(_serving))]
    try:
        for future in helping:
            _requests.put((future, copy_context(), work))  # with the flag and NumPy's errstate
        work()
    finally:
        started = [future for future in helping if not future.cancel()]
        wait(started)
    for future in started:
        future.result()
