"""A plan for the card is a list of launches, which pass values to each other through scratch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias, TypeVar

from opwire.prims.core import Primitive
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, Shape, dense, strided
from opwire_kernels.arrays import Array, outputs_of
from opwire_kernels.cuda.blocks import addresses
from opwire_kernels.cuda.streams import CudaStream, StreamPool, current_stream
from opwire_kernels.table import Plan

ALIGNMENT = 256
# A call that needs more launches than this goes to the host.
_MOST_LAUNCHES = 4096
# A call of up to these launches and elements may be waited for on the thread that received it.
_FEW_LAUNCHES, _FEW_ELEMENTS = 16, 2**22

# Called with the stream, and then the address of each of its places. It does not wait.
Launch: TypeAlias = Callable[..., object]
Function = TypeVar("Function", bound=Callable[..., None])

# Each is called as `planner(recipe, *inputs, out=view or views, **attrs)`, on non-empty operands.
PLANNERS: dict[Primitive, Callable[..., None]] = {}


def planner(*primitives: Primitive) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        PLANNERS.update(dict.fromkeys(primitives, function))
        return function

    return register


class Declined(Exception):  # noqa: N818
    """The planner cannot take this call."""


class View(NamedTuple):
    """Elements of a call's operand or of its scratch. `offset` counts bytes."""

    slot: int
    offset: int
    layout: Layout

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def strides(self) -> Shape:
        return self.layout.strides

    def strided(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> "View":
        layout = strided(self.dtype, tuple(shape), tuple(strides))
        return View(self.slot, self.offset + skip * self.dtype.itemsize, layout)

    def broadcast(self, shape: Shape) -> "View":
        return self._replace(layout=self.layout.broadcast(shape))

    def permuted(self, *axes: int) -> "View":
        return self._replace(layout=self.layout.permuted(axes))

    def reshaped(self, *shape: int) -> "View":
        if (layout := self.layout.reshaped(shape)) is None:
            raise Declined
        return self._replace(layout=layout)

    def with_axis(self, axis: int) -> "View":
        """With a new axis of extent 1."""
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(axis, 1)
        strides.insert(axis, 0)
        return self.strided(shape, strides)

    def narrowed(self, axis: int, start: int, length: int) -> "View":
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return self.strided(shape, self.strides, start * self.strides[axis])


class Launches:
    """A plan's `run`. All but those that wait can be captured in a CUDA graph."""

    def __init__(self, recipe: "Recipe") -> None:
        self._steps, self._loads = recipe.steps, recipe.loads
        self.checks, self.waits = recipe.checks, recipe.waits
        # The first run compiles our kernels, and loads those of the libraries.
        self.has_run = False
        is_long = self.checks and recipe.outputs[0].layout.size > _FEW_ELEMENTS
        self._is_quick = not (self.waits or is_long or len(self._steps) > _FEW_LAUNCHES)

    def __call__(
        self, *inputs: Array, out: Array | tuple[Array, ...], scratch: Array | None = None
    ) -> None:
        stream = current_stream()
        if not (self.has_run and self._is_quick):
            stream.require_time()
        if self.checks:
            stream.catch_up()
        arrays = inputs + outputs_of(out)
        try:
            self.launch(
                stream, addresses(arrays if scratch is None else (*arrays, scratch), stream)
            )
        finally:
            if self.checks:
                stream.wait()
                if report := stream.fault.take(stream.raw):
                    raise report.error()

    def load(self, stream: CudaStream) -> None:
        """Compile our kernels. That can fail, so it comes before any of them writes."""
        for load in self._loads:
            load(stream)

    def launch(self, stream: CudaStream, starts: Sequence[int]) -> None:
        """`starts` has the address of each input, each output and the scratch."""
        if not self.has_run:
            self.load(stream)
        for launch, places in self._steps:
            launch(stream, *[starts[slot] + offset for slot, offset in places])
        self.has_run = True


class Recipe:
    """Collects the launches of one call."""

    def __init__(
        self, streams: StreamPool, inputs: Sequence[Layout], outputs: Sequence[Layout]
    ) -> None:
        self.streams = streams
        views = [View(slot, 0, layout) for slot, layout in enumerate((*inputs, *outputs))]
        self.inputs, self.outputs = views[: len(inputs)], views[len(inputs) :]
        self.steps: list[tuple[Launch, list[tuple[int, int]]]] = []
        self.loads: list[Callable[[CudaStream], None]] = []
        # Whether a kernel may report a fault, and whether a launch waits for the card after all.
        self.checks = self.waits = False
        # Bytes that the launches take from CuPy.
        self.temporaries = 0
        self._used = self._scratch = 0

    def temporary(self, dtype: DType, shape: Shape, order: Shape | None = None) -> View:
        layout = dense(dtype, shape, order)
        view = View(len(self.inputs) + len(self.outputs), self._used, layout)
        self._used += -(-max(layout.nbytes, 1) // ALIGNMENT) * ALIGNMENT
        self._scratch = max(self._scratch, self._used)
        return view

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Later temporaries may take the room of those that are made in the block."""
        used = self._used
        yield
        self._used = used

    def add(self, launch: Launch, *views: View) -> None:
        if len(self.steps) >= _MOST_LAUNCHES:
            raise Declined
        self.steps.append((launch, [(view.slot, view.offset) for view in views]))

    def plan(self) -> Plan:
        return Plan(Launches(self), self._scratch, self.temporaries, 2048 * len(self.steps))
