"""How a transform takes over the calls on its tensors.

A transform traces whole buffers: `buffer.traced` stands for the contents, and tensors stay plain
strided views of it. Each use of a view is offered to the transform as the `view` primitive, and a
write replaces the buffer's contents with an `update_view` of them. So every view sees every
write, as it does outside a transform, while the transform sees only pure calls.

A buffer has the layout that it would have outside, so the same reshapes are views. Its tracer has
the elements in the order of memory, or else has the buffer's own spec and is row-major.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Self, TypeAlias

from opwire import prims
from opwire.array_api import dispatch, recording
from opwire.array_api.recording import UnreadableError as UnreadableError
from opwire.array_api.tensor import Tensor
from opwire.array_api.windows import windows_to
from opwire.prims.core import Attrs, Primitive
from opwire.prims.layout import Shape, Spec, dense, memory_order
from opwire.runtime.buffers import Buffer
from opwire.runtime.context import Context

_levels = count()
_key_markers: ContextVar[tuple[Callable[[Tensor], Tensor], ...]] = ContextVar("markers", default=())


class Tracer:
    """A value under a transform, made of tensors that only outer transforms trace.

    It never changes: a write gives the buffer another tracer.
    """

    __slots__ = ("spec", "trace")

    def __init__(self, trace: "Trace", spec: Spec) -> None:
        self.trace = trace
        self.spec = spec

    def check_write(self, target: Buffer) -> None:
        """Raise if this may not become the contents of `target`."""

    @staticmethod
    def offer(primitive: Primitive, inputs: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
        """Hand a call with a traced input to the innermost transform."""
        trace = innermost(inputs)
        if trace is None:
            return dispatch.bind_all(primitive, inputs, attrs)
        context = None
        for x in inputs:
            context = context or x.buffer.context
        inputs = [x if x.buffer.context is context else placed(x, context) for x in inputs]
        call = dispatch.prepare(primitive, *[x.layout for x in inputs], **attrs).call
        if primitive is prims.copy_into:
            half = len(inputs) // 2
            _write(inputs[:half], inputs[half:])
            return []
        values = [trace.tracer_of(x) for x in inputs]
        first, *rest = trace.process(
            primitive, values, call.attrs, [out.spec for out in call.outputs]
        )
        return [tensor_of(first, context, call.order), *[tensor_of(x, context) for x in rest]]


Values: TypeAlias = Sequence[Tracer | Tensor]


class Trace(ABC):
    """One run of a transform. It is active inside its `with` block, and the newest goes first."""

    def __init__(self) -> None:
        self.level = next(_levels)
        self.finished = False
        self.recorder = recording.thread.recorder

    def __enter__(self) -> Self:
        recording.thread.transforms += 1
        return self

    def __exit__(self, *_: object) -> None:
        recording.thread.transforms -= 1
        self.finished = True

    @abstractmethod
    def process(
        self, primitive: Primitive, inputs: Values, attrs: Attrs, outputs: Sequence[Spec]
    ) -> Values:
        """The results of a checked call with an input that this trace traces.

        A result that it need not trace is returned as a tensor with a buffer of its own.
        """

    @abstractmethod
    def plain_value(self, tracer: Tracer, *, as_array: bool) -> Tensor:
        """The value with this trace taken off, for reading or for use after the trace has ended.

        `as_array` says that it is being read as an array, which code could go on computing with.
        Raises `UnreadableError` if there is no such value.
        """

    def tracer_of(self, x: Tensor) -> Tracer | Tensor:
        """What `x` is to this trace: a tracer, or `x` itself if the trace does not trace it."""
        if x.buffer.traced is not None and x.buffer.traced.trace.finished:
            settle(x.buffer)
        whole: Tracer | None = x.buffer.traced
        if whole is None or whole.trace is not self:
            return x
        if x.dtype is not whole.spec.dtype:
            raise TypeError(f"a {whole.spec.dtype} tensor under a transform was read as {x.dtype}")
        if x.layout is x.buffer.layout and x.shape == whole.spec.shape:
            return whole
        value: Tracer | Tensor = whole
        for attrs in windows_to(x, whole.spec):
            (value,) = self.process(prims.view, [value], attrs, [Spec(x.dtype, attrs["shape"])])
        return value


def tensor_of(
    value: Tracer | Tensor, context: Context | None, order: Shape | None = None
) -> Tensor:
    """The tensor through which user code and rules see a tracer."""
    if isinstance(value, Tensor):
        return value if order is None else dispatch.bind(prims.copy, value, order=order)
    layout = dense(*value.spec) if order is None else dense(*value.spec, order)
    buffer = Buffer(context, None, layout)
    buffer.traced = value
    return Tensor(buffer, layout, 0)


def settle(buffer: Buffer) -> None:
    """Give a buffer that outlived its transform plain contents again."""
    while (tracer := buffer.traced) is not None and tracer.trace.finished:
        # Where its transform ran: a program that is being recorded now must capture the contents.
        with recording.recording_to(tracer.trace.recorder):
            value = tracer.trace.plain_value(tracer, as_array=False)
            order = memory_order(buffer.layout) if tracer.spec == buffer.layout.spec else None
            buffer.take_contents(dispatch.bind(prims.copy, value, order=order).buffer)


def readable(x: Tensor, *, as_array: bool) -> Tensor:
    """A tensor with the values of `x` that no transform traces."""
    while True:
        settle(x.buffer)
        if (whole := x.buffer.traced) is None:
            return x
        value = whole.trace.plain_value(whole, as_array=as_array)
        for attrs in windows_to(x, whole.spec):
            value = dispatch.bind(prims.view, value, **attrs)
        x = value


def innermost(tensors: Iterable[Tensor]) -> Trace | None:
    """The newest of the active traces that trace these tensors."""
    newest = None
    for x in tensors:
        buffer = x.buffer
        if buffer.traced is not None and buffer.traced.trace.finished:
            settle(buffer)
        if (whole := buffer.traced) is not None and (
            not newest or whole.trace.level > newest.level
        ):
            newest = whole.trace
    return newest


def placed(x: Tensor, context: Context | None) -> Tensor:
    """`x`, tied to `context` if it is a constant of none, so that calls on it alone go there."""
    buffer = x.buffer
    if buffer.context is context or context is None:
        return x
    if buffer.context is not None:
        raise dispatch.mixed_contexts(context, buffer.context)
    return Tensor(Buffer(context, buffer.handle, buffer.layout), x.layout, x.offset)


@contextmanager
def marking_keys(marker: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Pass each new random key through `marker`, so a transform sees draws from no traced input."""
    token = _key_markers.set((*_key_markers.get(), marker))
    try:
        yield
    finally:
        _key_markers.reset(token)


def marked_key(key: Tensor) -> Tensor:
    for marker in _key_markers.get():
        key = marker(key)
    return key


def _write(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        if source.buffer.traced is not None:
            source.buffer.traced.check_write(target.buffer)
    if len(sources) > 1:  # all are read before any is written
        sources = [dispatch.bind(prims.copy, source) for source in sources]
    for target, source in zip(targets, sources, strict=True):
        buffer, layout = target.buffer, target.buffer.layout
        if not layout.contiguous or layout.dtype is not target.dtype:
            layout = dense(target.dtype, (layout.nbytes // target.dtype.itemsize,))
        if target.layout.contiguous and target.shape == layout.shape:
            updated = dispatch.bind(prims.copy, source)
        else:
            whole, place = Tensor(buffer, layout, 0), {"strides": target.strides}
            updated = dispatch.bind(prims.update_view, whole, source, offset=target.offset, **place)
        buffer.take_contents(updated.buffer)
        if recording.thread.recorder is not None:
            recording.thread.recorder.keep_displaced(buffer, updated.buffer)
