"""Streams that run their work only when it is waited for, so that a missing wait shows."""

import threading
import time
from collections import deque
from contextlib import contextmanager
from functools import partial
from itertools import count

# Held while work runs. It is reentrant, since a finalizer may free memory at any point.
card = threading.Condition(threading.RLock())
by_pointer = {}
_pointers = count(1)
_current = threading.local()
_lagging = threading.Event()


@contextmanager
def lagging():
    """In this block events only watch: a stream runs when it is itself synchronized."""
    _lagging.set()
    try:
        yield
    finally:
        with card:
            _lagging.clear()
            card.notify_all()


def current_stream():
    return _current.stream


class Stream:
    def __init__(self, non_blocking=False):
        assert non_blocking, "the others wait for the default stream"
        self.ptr = next(_pointers)
        self._queue, self._captured = deque(), None
        by_pointer[self.ptr] = self

    def __enter__(self):
        self.synchronize()  # what follows is NumPy, which does its work at once
        _current.stream = self
        return self

    def __exit__(self, *_):
        del _current.stream

    def add(self, work):
        (self._queue if self._captured is None else self._captured).append(work)

    def run_until(self, condition):
        assert self._captured is None, "a stream cannot be waited for while it is captured"
        with card:
            while self._queue and not condition():
                self._queue.popleft()()
            card.notify_all()

    def synchronize(self):
        self.run_until(lambda: False)

    @property
    def done(self):
        if not _lagging.is_set():
            self.synchronize()
        return not self._queue

    def record(self, event=None):
        event = event or Event()
        with card:
            event.point = point = _Point(self)
            self.add(point.reach) if self._queue else point.reach()
        return event

    def wait_event(self, event):
        self.add(event.point.wait)

    def begin_capture(self):
        self._captured = []

    def end_capture(self):
        graph, self._captured = Graph(self._captured), None
        return graph


class Graph:
    launches = 0

    def __init__(self, work):
        self._work = work

    def launch(self, stream):
        Graph.launches += 1
        for work in self._work:
            stream.add(work)


class _Point:
    def __init__(self, stream):
        self.time = None
        self.wait = partial(stream.run_until, self.is_reached)

    def reach(self):
        self.time = time.perf_counter()

    def is_reached(self):
        return self.time is not None


class Event:
    def __init__(self, block=False):
        self.point = None

    @property
    def done(self):
        return self.point.is_reached()

    def synchronize(self):
        with card:
            card.wait_for(lambda: self.done or not _lagging.is_set())
            self.point.wait()


def get_elapsed_time(start, end):
    return 1000 * (end.point.time - start.point.time)
