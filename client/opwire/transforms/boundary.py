"""The checks and conversions on what goes into a transform and comes out of it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from opwire import prims
from opwire.array_api.arguments import integers
from opwire.array_api.conversion import asarray
from opwire.array_api.dispatch import bind
from opwire.array_api.functions.creation import zeros
from opwire.array_api.promotion import DEFAULT_DTYPES, common_dtype, tensor
from opwire.array_api.tensor import Scalar, Tensor, read_only
from opwire.array_api.tracing import Tracer, placed, tensor_of
from opwire.prims import dtypes
from opwire.prims.layout import Layout, memory_order, strided
from opwire.runtime.context import Context
from opwire.transforms.trees import Rebuild, flatten, matching_leaves

_NUMERIC = (Tensor, Scalar, np.ndarray, np.generic)
_OTHER_NAME = (
    "an input was written to under another name while the function ran; "
    "write to the function's own argument, or pass a copy"
)


def argument_tuple(function: str, name: str, values: Any) -> tuple[Any, ...]:
    if not isinstance(values, tuple | list):
        raise TypeError(
            f"opwire.{function}: {name} is a {type(values).__name__}; "
            "expected a tuple or list with an entry for each argument"
        )
    return tuple(values)


def argument_places(function: str, name: str, argnums: Any, count: int) -> list[int]:
    """The positions that `argnums` names among `count` arguments."""
    places = integers(f"opwire.{function}: {name}", argnums)
    if any(not -count <= place < count for place in places):
        raise TypeError(
            f"opwire.{function}: {name} is {argnums}, but the call has {count} positional arguments"
        )
    if len({place % count for place in places}) < len(places):
        raise ValueError(f"opwire.{function}: {name} is {argnums}; expected each at most once")
    return [place % count for place in places]


def differentiable_inputs(function: str, tree: Any) -> tuple[list[Tensor], Rebuild]:
    leaves, rebuild = flatten(tree)
    inputs = [tensor(x, *leaves) if isinstance(x, _NUMERIC) else x for x in leaves]
    for x in inputs:
        if not isinstance(x, Tensor) or x.dtype not in dtypes.INEXACT:
            found = f"has dtype {x.dtype}" if isinstance(x, Tensor) else f"is a {type(x).__name__}"
            raise TypeError(
                f"opwire.{function}: an input {found}, which has no derivative; "
                "expected real or complex floating-point values"
            )
    return [placed(x, x.device) for x in inputs], rebuild


def differentiable_outputs(
    function: str, returned: Any, has_aux: bool
) -> tuple[list[Tensor], Rebuild, list[Any]]:
    """The result's tensors, how to rebuild it, and a list that holds aux if there is one."""
    aux = []
    if has_aux:
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError(
                f"opwire.{function}: has_aux is True, but the function returned a "
                f"{type(returned).__name__}; expected a pair, (result, aux)"
            )
        returned, *aux = returned
    outputs, rebuild = flatten(returned)
    for x in outputs:
        if not isinstance(x, Tensor):
            raise TypeError(
                f"opwire.{function}: the function returned a {type(x).__name__}, which carries no "
                "derivative; expected tensors"
            )
    return outputs, rebuild, aux


def tensors_like(function: str, name: str, model: Any, given: Any) -> list[Tensor]:
    """The leaves of `given`, which must match the tensors of `model` in place, shape and dtype."""
    pairs = zip(matching_leaves(function, name, given, model), flatten(model)[0], strict=True)
    return [tensor_like(function, name, value, like) for value, like in pairs]


def tensor_like(function: str, name: str, value: Any, like: Tensor) -> Tensor:
    expected = f"expected a {like.dtype} tensor of shape {like.shape}"
    if not isinstance(value, _NUMERIC):
        raise TypeError(f"opwire.{function}: {name} holds a {type(value).__name__}; {expected}")
    if type(value) in DEFAULT_DTYPES:
        value = asarray(value, common_dtype([like.dtype], [value.__class__]), device=like.device)
    x = placed(tensor(value, like), like.device)
    if x.layout.spec != like.layout.spec:
        error = ValueError if x.dtype is like.dtype else TypeError
        raise error(
            f"opwire.{function}: {name} holds a {x.dtype} tensor of shape {x.shape}; {expected}"
        )
    return x


def row_major(x: Tensor) -> Tensor:
    """One copy now, where each view of a strided tensor would take its own."""
    return x if x.layout.contiguous else x.copy()


def argument(tracer: Tracer, context: Context | None, given: Layout) -> Tensor:
    """The tensor that a function gets for one that lay as `given`: the same reshapes are views."""
    if given.contiguous:
        return tensor_of(tracer, context)
    shares = given.overlaps_itself()
    layout = _spread_out(given) if shares else _with_narrow_gaps(given)
    if layout.highest == layout.size - 1 and not layout.lowest:
        x = tensor_of(tracer, context, memory_order(layout))
    else:
        memory = zeros(layout.highest - layout.lowest + 1, given.dtype, device=context)
        place = {"strides": layout.strides, "offset": -layout.lowest}
        filled = bind(prims.update_view, memory, tensor_of(tracer, context), **place)
        x = Tensor(filled.buffer, layout, -layout.lowest)
    # Each element has a derivative of its own, so a write could not reach those that shared it.
    return read_only(x) if shares else x


def _spread_out(given: Layout) -> Layout:
    """Row-major, with a gap wherever two axes of `given` do not merge."""
    strides, step, next_if_adjacent = [0] * given.ndim, 1, None
    for axis in reversed(range(given.ndim)):
        extent, stride = given.shape[axis], given.strides[axis]
        if extent > 1:
            strides[axis] = step = step + (next_if_adjacent not in (None, stride))
            step, next_if_adjacent = step * extent, stride * extent
    return strided(given.dtype, given.shape, tuple(strides))


def _with_narrow_gaps(given: Layout) -> Layout:
    """A layout in which the axes of every view merge just where they do in `given`.

    Two axes merge if one's stride is the other's times its extent. Axes that span S elements add
    at most S to the one side and 2S to the other, so all outer steps above 3S act alike.
    """
    strides = [step if n > 1 else 0 for step, n in zip(given.strides, given.shape, strict=True)]
    inner_first = sorted(
        (a for a, step in enumerate(strides) if step), key=lambda a: abs(strides[a])
    )
    span = 0
    for place, axis in enumerate(inner_first):
        outer, enough = inner_first[place:], 3 * span + 1
        if (unit := math.gcd(*(strides[a] for a in outer))) > enough:
            for a in outer:
                strides[a] = strides[a] // unit * enough
        span += abs(strides[axis]) * (given.shape[axis] - 1)
    return strided(given.dtype, given.shape, tuple(strides))


def copy_or_zeros(derivative: Tensor | None, like: Tensor) -> Tensor:
    if derivative is None:
        return zeros(like.shape, like.dtype, device=like.device)
    return placed(derivative, like.device).copy()


@contextmanager
def left_unwritten(
    function: str, inputs: Sequence[Tensor], problem: str = _OTHER_NAME
) -> Iterator[None]:
    """Tracers share the inputs' memory, so a write under another name would change them unseen."""
    versions = [x.buffer.version for x in inputs]
    yield
    if versions != [x.buffer.version for x in inputs]:
        raise RuntimeError(f"opwire.{function}: {problem}")
