"""CUDA streams and events, and the errors that come back from the card."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import NamedTuple

import cupy
import cupyx
import numpy as np
from cupy.cuda import runtime

from opwire_kernels.errors import id_error, image_error, index_error, probability_error
from opwire_kernels.streams import Postponed

# By `FaultKind` in include/base.cuh. Each takes the value, and the bound that it broke.
_ERRORS: dict[int, Callable[[int, int], Exception]] = {
    1: index_error,
    2: id_error,
    3: image_error,
    4: lambda bits, _: probability_error(float(np.int64(bits).view(np.float64))),
    5: lambda value, extent: index_error(value % 2**64, extent),
}
_MOST_HELD = 16


# The attribute that holds the status, and its value. By name, since CuPy loads them at first use.
_OUT_OF_MEMORY = {
    "CUDARuntimeError": ("status", 2),
    "CUDADriverError": ("status", 2),
    "CUBLASError": ("status", 3),
    "CUSOLVERError": ("status", 2),
    "CuFFTError": ("result", 2),
}


@contextmanager
def raising_memory_error() -> Iterator[None]:
    """CuPy's libraries each report a lack of memory differently. The engine knows MemoryError."""
    try:
        yield
    except RuntimeError as error:
        field = _OUT_OF_MEMORY.get(type(error).__name__)
        if field is None or getattr(error, field[0]) != field[1]:
            raise
        raise MemoryError(f"the GPU is out of memory ({error})") from None


class _Thread(threading.local):
    stream: "CudaStream | None" = None


_thread = _Thread()


def current_stream() -> "CudaStream":
    stream = _thread.stream
    assert stream is not None
    return stream


def stream_if_any() -> "CudaStream | None":
    return _thread.stream


class Report(NamedTuple):
    """Not the error itself: a frame that held the error it raises would keep its buffers alive."""

    kind: int
    value: int
    bound: int
    op: int

    def error(self) -> Exception:
        return _ERRORS[self.kind](self.value, self.bound)


class Fault:
    """`struct Fault` of include/base.cuh. Once it is set, our kernels write nothing more.

    So whoever launches a kernel that checks must `take` it, even if a later launch fails.
    """

    def __init__(self, stream: cupy.cuda.Stream) -> None:
        self._report = cupyx.zeros_pinned(4, np.int64)
        with stream:
            self._memory = cupy.cuda.malloc_async(16)
        fields = np.array([0, self._report.ctypes.data], np.uint64)
        self._memory.copy_from_host_async(fields.ctypes.data, fields.nbytes, stream)
        self.address: int = self._memory.ptr

    def take(self, stream: cupy.cuda.Stream) -> Report | None:
        """What set it, once the stream has drained."""
        if not self._report[0]:
            return None
        report = Report(*self._report.tolist())
        self._report[0] = 0
        self._memory.memset_async(0, 8, stream)
        return report


class CudaEvent:
    def __init__(self, stream: "CudaStream") -> None:
        self._stream, self._serial, self._origin = stream, stream.serial, stream.origin
        self._event = stream.raw.record(cupy.cuda.Event(block=True))

    @property
    def reached(self) -> bool:
        if self._stream.landed < self._serial and self._event.done:
            self._stream.landed = self._serial
        return self._stream.landed >= self._serial

    @property
    def time(self) -> float:
        self._event.synchronize()
        event, began = self._origin
        return began + float(cupy.cuda.get_elapsed_time(event, self._event)) / 1000

    def wait(self) -> None:
        self._event.synchronize()


class CudaStream:
    def __init__(self, streams: "StreamPool") -> None:
        self.streams = streams
        self.raw = cupy.cuda.Stream(non_blocking=True)
        self.fault = Fault(self.raw)
        # The number under which kernels report to `fault`.
        self.op = 0
        self.tf32 = self.used_host = self.is_unattended = False
        # Work belongs to the serial under which it was launched. That of `landed` is all done.
        self.serial, self.landed = 1, 0
        # An event at a known time.
        self.origin = (cupy.cuda.Event(), 0.0)
        self.constants: dict[bytes, cupy.ndarray] = {}
        self._held: deque[tuple[int, object]] = deque()
        self._deadline: float | None = None

    @contextmanager
    def running(self, deadline: float | None) -> Iterator["CudaStream"]:
        runtime.setDevice(self.streams.index)
        outer, _thread.stream, self._deadline = _thread.stream, self, deadline
        self.is_unattended = False
        try:
            yield self
        finally:
            _thread.stream = outer

    def hold(self, source: object) -> None:
        """Keep the host's memory for a copy that has already been launched. It may wait."""
        self._let_go()
        self._held.append((self.serial, source))
        if len(self._held) > _MOST_HELD:
            self.wait()

    def _let_go(self) -> None:
        while self._held and self._held[0][0] <= self.landed:
            self._held.popleft()

    def require_time(self) -> None:
        if self._deadline is not None:
            raise Postponed

    def catch_up(self) -> None:
        """Called before brief work that will be waited for."""
        while self._deadline is not None and not self.raw.done:
            if perf_counter() > self._deadline:
                raise Postponed

    def drain(self) -> None:
        self.catch_up()
        self.wait()

    def wait(self) -> None:
        """As `drain`, but never postponed."""
        self.raw.synchronize()
        self.landed = self.serial
        self.serial += 1

    def record_event(self) -> CudaEvent:
        event = CudaEvent(self)
        self.serial += 1
        return event

    def release(self) -> None:
        self._let_go()
        self.streams.idle.append(self)


class StreamPool:
    """The streams of one card. None is ever destroyed, so a block can be freed on any."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.idle: list[CudaStream] = []
        # Whether memory is cleared as it comes from the driver, whose pool all tenants share.
        self.clears = False

    def acquire(self) -> CudaStream:
        runtime.setDevice(self.index)
        try:
            stream = self.idle.pop()
        except IndexError:
            with raising_memory_error():
                stream = CudaStream(self)
        stream.origin = (stream.raw.record(stream.origin[0]), perf_counter())
        return stream

    @contextmanager
    def borrowed(self) -> Iterator[CudaStream]:
        """This thread's stream, or outside a job, an idle one. What it is given is waited for."""
        if (stream := _thread.stream) is not None:
            stream.catch_up()
            yield stream
            stream.wait()
        else:
            with self.idle_stream() as stream:
                yield stream

    @contextmanager
    def idle_stream(self) -> Iterator[CudaStream]:
        with self.acquire().running(None) as stream:
            try:
                yield stream
            finally:
                stream.wait()
                stream.release()
