"""Batching: each value has a hidden first axis, and each call works on the whole batch."""

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any, Literal, NamedTuple

from opwire.array_api.arguments import integer, wrap_axis
from opwire.array_api.conversion import asarray
from opwire.array_api.dispatch import copy_into
from opwire.array_api.promotion import tensor
from opwire.array_api.tensor import Tensor
from opwire.array_api.tracing import (
    Trace,
    Tracer,
    UnreadableError,
    Values,
    innermost,
    marking_keys,
    placed,
)
from opwire.array_api.views import broadcast_to, moveaxis
from opwire.prims.core import Attrs, Primitive
from opwire.prims.layout import Spec, strided
from opwire.runtime.buffers import Buffer
from opwire.runtime.context import Context
from opwire.runtime.current import current_context
from opwire.transforms.boundary import argument, left_unwritten, row_major
from opwire.transforms.forward import Rule, Varying, entering
from opwire.transforms.trees import flatten, spread_prefix


class Batch(NamedTuple):
    """The batch's size, and which of a call's inputs have it as their first axis."""

    size: int
    has_axis: tuple[bool, ...]

    def everywhere(self, *inputs: Tensor) -> list[Tensor]:
        """The inputs, with the axis broadcast onto those that lack it."""
        return [
            x if has_axis else broadcast_to(x, (self.size, *x.shape))
            for x, has_axis in zip(inputs, self.has_axis, strict=True)
        ]


# Called as `rule(batch, *inputs, **attrs)`. A rule returns the outputs with the batch axis first.
BATCH_RULES: dict[Primitive, Callable[..., Any]] = {}


def batch_rule(primitive: Primitive) -> Callable[[Rule], Rule]:
    return entering(BATCH_RULES, primitive)


class Batched(Tracer):
    __slots__ = ("value",)
    trace: "BatchTrace"

    def __init__(self, trace: Trace, value: Tensor) -> None:
        super().__init__(trace, Spec(value.dtype, value.shape[1:]))
        self.value = value

    def check_write(self, target: Buffer) -> None:
        if self.trace.is_newer_than(target):
            raise ValueError(
                "vmap has a value for each element of the batch, and the target, made outside "
                "it, has room for one; return the values, or pass a batch of targets to vmap"
            )
        if self.value.buffer.traced is not None:
            self.value.buffer.traced.check_write(target)


class BatchTrace(Trace):
    def __init__(self, size: int, context: Context) -> None:
        super().__init__()
        self.size = size
        self.context = context
        self._first_handle = context.next_number()

    def process(
        self, primitive: Primitive, inputs: Values, attrs: Attrs, outputs: Sequence[Spec]
    ) -> Values:
        if primitive not in BATCH_RULES:
            raise TypeError(f"{primitive.name} cannot be batched")
        batch = Batch(self.size, tuple(isinstance(x, Batched) for x in inputs))
        values = [x.value if isinstance(x, Batched) else x for x in inputs]
        found = BATCH_RULES[primitive](batch, *values, **attrs)
        return [Batched(self, value) for value in ([found] if isinstance(found, Tensor) else found)]

    def plain_value(self, tracer: Tracer, *, as_array: bool) -> Tensor:
        raise UnreadableError(
            "a tensor that vmap is batching has a value for each element of the batch, so it "
            "cannot be read or kept; return it, and choose with opwire.where"
        )

    def is_newer_than(self, buffer: Buffer) -> bool:
        """Whether the buffer's contents were there before this trace began."""
        while isinstance(whole := buffer.traced, Varying | Batched):
            if whole.trace.level >= self.level:
                return False
            buffer = (whole.primal if isinstance(whole, Varying) else whole.value).buffer
        return type(buffer.handle) is int and buffer.handle < self._first_handle

    def join(self, value: Tensor) -> Tensor:
        """The tensor that stands for each slice of `value` along its first axis."""
        each = strided(value.dtype, value.shape[1:], value.strides[1:])
        return argument(Batched(self, row_major(value)), value.device, each)

    def spread(self, x: Tensor) -> Tensor:
        """`x` as a batched tensor, with the same value for each element."""
        return self.join(broadcast_to(x, (self.size, *x.shape)))

    def split(self, x: Tensor) -> Tensor:
        """The values of `x` for the whole batch, along a first axis."""
        tracer = self.tracer_of(x)
        if isinstance(tracer, Batched):
            return tracer.value
        return broadcast_to(placed(x, x.buffer.context or self.context), (self.size, *x.shape))

    def traces(self, x: object) -> bool:
        return isinstance(x, Tensor) and innermost([x]) is self


def vmap(
    fun: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    *,
    axis_size: int | None = None,
    randomness: Literal["different", "same"] = "different",
) -> Callable[..., Any]:
    """`fun` mapped over an axis of its arguments, in one call of each operator.

    `in_axes` and `out_axes` are an axis, None for no axis, or a tree of them that is a prefix of
    the arguments or the result. Keyword arguments are mapped over axis 0. Each element gets random
    numbers of its own, unless `randomness` is "same".
    """
    if randomness not in ("different", "same"):
        raise ValueError(
            f"opwire.vmap: randomness is {randomness!r}; expected 'different' or 'same'"
        )

    @wraps(fun)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, rebuild = flatten((args, kwargs))
        axes = spread_prefix("vmap", "in_axes", in_axes, args) + [0] * len(flatten(kwargs)[0])
        stacks = {
            place: _axis_first(tensor(leaves[place], *leaves), axis)
            for place, axis in enumerate(axes)
            if axis is not None
        }
        size = _batch_size(stacks.values(), axis_size)
        context = next((x.device for x in leaves if isinstance(x, Tensor)), None)
        with BatchTrace(size, context or current_context()) as trace:
            slices = {place: trace.join(x) for place, x in stacks.items()}
            marker = trace.spread if size and randomness == "different" else lambda key: key
            with left_unwritten("vmap", list(stacks.values())), marking_keys(marker):
                args, kwargs = rebuild(slices.get(place, x) for place, x in enumerate(leaves))
                returned = fun(*args, **kwargs)
            outputs, rebuild = flatten(returned)
            axes = spread_prefix("vmap", "out_axes", out_axes, returned)
            results = [_stacked(trace, x, axis) for x, axis in zip(outputs, axes, strict=True)]
            for place, x in slices.items():
                if x.buffer.version:  # a loop over the slices would have written to the argument
                    copy_into([stacks[place]], [trace.split(x)])
        return rebuild(results)

    return mapped


def _axis_first(x: Tensor, axis: int) -> Tensor:
    return moveaxis(x, wrap_axis(axis, x.shape, name="opwire.vmap: in_axes"), 0)


def _batch_size(stacks: Iterable[Tensor], axis_size: int | None) -> int:
    sizes = {x.shape[0] for x in stacks}
    if axis_size is not None:
        sizes.add(integer("opwire.vmap: axis_size", axis_size))
    if not sizes:
        raise ValueError("opwire.vmap: in_axes maps no argument; map one, or give axis_size")
    if len(sizes) > 1:
        raise ValueError(f"opwire.vmap: the mapped axes have sizes {sorted(sizes)}; expected one")
    return sizes.pop()


def _stacked(trace: BatchTrace, output: Any, axis: int | None) -> Any:
    if axis is None:
        if trace.traces(output):
            raise ValueError(
                "opwire.vmap: out_axes is None for a result that varies over the batch; "
                "expected an axis"
            )
        return output.copy() if isinstance(output, Tensor) else output
    x = output if isinstance(output, Tensor) else asarray(output, device=trace.context)
    axis = wrap_axis(axis, x.shape, added=1, name="opwire.vmap: out_axes")
    return moveaxis(trace.split(x), 0, axis).copy()
