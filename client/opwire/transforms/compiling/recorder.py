"""Notes the calls that a function makes, in place of queueing them."""

from collections.abc import Callable, Sequence

from opwire.array_api import recording, tracing
from opwire.array_api.dispatch import copy_into, decomposed, mixed_contexts, prepare
from opwire.array_api.recording import Symbol
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import Attrs, Primitive
from opwire.prims.layout import Layout, dense
from opwire.runtime.buffers import Buffer, ReadOnlyBuffer
from opwire.runtime.context import Context
from opwire.runtime.current import current_context
from opwire.runtime.sites import calling_site
from opwire.transforms.compiling.graph import Node, Use, span_of

# The widest element, in bytes.
_WIDEST = 16


class GraphRecorder(recording.Recorder):
    def __init__(self) -> None:
        self._context: Context | None = None
        self.nodes: list[Node] = []
        # The buffers from outside that it has met, by handle.
        self.outside: dict[int, Buffer] = {}
        # What each replay calls, in order. Their bytes, padded to `_WIDEST`, make one constant.
        self.feeds: list[recording.Feed] = []
        self.fed_handle: Symbol | None = None
        self._displaced: list[tuple[Buffer, Buffer]] = []
        self._made: set[int] = set()
        self.fed_bytes = 0

    @property
    def context(self) -> Context:
        """The one context of all its calls."""
        if self._context is None:
            self._context = current_context()
        return self._context

    def record(self, primitive: Primitive, inputs: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
        if any(x.buffer.traced is not None for x in inputs):
            return tracing.Tracer.offer(primitive, inputs, attrs)
        uses = [self.use(x) for x in inputs]
        prepared = prepare(primitive, *[x.layout for x in inputs], **attrs)
        context = self.context
        if primitive.name not in context.primitives:
            return decomposed(primitive, inputs, attrs, context)
        results = [Tensor(Buffer(context, self.symbol(), x), x, 0) for x in prepared.outputs]
        handles = [int(x.buffer.handle) for x in results]
        self._made.update(handles)
        self.nodes.append(Node(prepared, uses, handles, calling_site(2)))
        return results

    def use(self, x: Tensor) -> Use:
        buffer, handle = x.buffer, x.buffer.handle
        if self.finished or (type(handle) is Symbol and handle.recorder is not self):
            raise recording.escaped()
        self.enter(buffer.context)
        if type(handle) is int:
            self.outside.setdefault(handle, buffer)
        return Use.of(x)

    def stand_ins(self, views: Sequence[Tensor]) -> list[Tensor]:
        """The same views of a new buffer, which holds only what they span and has no values."""
        first, (start, end) = views[0], span_of(views)
        self.enter(first.buffer.context)
        whole = len(views) == 1 and first.layout.contiguous
        layout = first.layout if whole else dense(first.dtype, ((end - start) // first.itemsize,))
        if layout.nbytes != end - start:
            layout = dense(dtypes.uint8, (end - start,))
        buffer = (Buffer if first.buffer.writable else ReadOnlyBuffer)(
            self.context, self.symbol(), layout
        )
        buffer.storage_format = first.buffer.storage_format
        return [Tensor(buffer, x.layout, x.offset - start // x.itemsize) for x in views]

    def fed(self, layout: Layout, context: Context | None, make: recording.Feed) -> Tensor:
        self.enter(context)
        if self.fed_handle is None:
            self.fed_handle = self.symbol()
        padding = bytes(-layout.nbytes % _WIDEST)
        self.feeds.append((lambda values: make(values) + padding) if padding else make)
        start, self.fed_bytes = self.fed_bytes, self.fed_bytes + layout.nbytes + len(padding)
        buffer = ReadOnlyBuffer(self.context, self.fed_handle, layout)
        return Tensor(buffer, layout, start // layout.dtype.itemsize)

    def repeat(self, effect: Callable[[], object]) -> None:
        def feed(_: object) -> bytes:
            effect()
            return b""

        self.feeds.append(feed)

    def keep_displaced(self, buffer: Buffer, contents: Buffer) -> None:
        if contents.handle is not None and contents.handle not in self._made:
            self._displaced.append((buffer, contents))
            if type(contents.handle) is int:
                self.outside[contents.handle] = buffer

    def write_back(self) -> None:
        """Turn what transforms did to buffers from outside into real writes."""
        for buffer, contents in self._displaced:
            tracing.settle(buffer)
            layout = dense(dtypes.uint8, (buffer.layout.nbytes,))
            copy_into([Tensor(contents, layout, 0)], [Tensor(buffer, layout, 0)])
        self.restore()

    def restore(self) -> None:
        while self._displaced:
            buffer, contents = self._displaced.pop()
            buffer.take_contents(contents)

    def close(self) -> None:
        """Tensors that escaped refer to it, and must keep nothing alive."""
        self.restore()
        self.finished = True
        self.nodes, self.outside, self.feeds, self._made = [], {}, [], set()

    def symbol(self) -> Symbol:
        return Symbol(self.context.next_number(), self)

    def enter(self, context: Context | None) -> None:
        if context is not self._context and context is not None:
            if self._context is not None:
                raise mixed_contexts(self._context, context)
            self._context = context
