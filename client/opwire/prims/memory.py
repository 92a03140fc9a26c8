"""Primitives that create, move, convert and check elements."""

from opwire.prims import dtypes
from opwire.prims.core import (
    Kind,
    primitive,
    require_axes,
    require_dtype,
    require_same_dtype,
    require_shape,
)
from opwire.prims.dtypes import DType
from opwire.prims.layout import Shape, Spec, strided
from opwire.prims.work import one_pass


@primitive(kind=Kind.ELEMENTWISE, fuses=True, memory_format="any", takes_float8=True)
def copy(x: Spec) -> Spec:
    """The elements of `x` in a new buffer. From a broadcast constant, this is a fill."""
    return x


@primitive(kind=Kind.ELEMENTWISE, fuses=True, memory_format="same", takes_float8=True)
def cast(x: Spec, *, dtype: DType) -> Spec:
    """`x` converted to `dtype`, as C converts. Complex to real keeps the real part."""
    return Spec(dtype, x.shape)


@primitive(kind=Kind.ELEMENTWISE, fuses=True)
def saturate(x: Spec, *, dtype: DType) -> Spec:
    """`x` as float32, clamped to the float32s in the range of `dtype`, then rounded to even.

    NaN gives 0.
    """
    require_dtype("x", x, dtypes.REAL)
    result = Spec(dtype, x.shape)
    require_dtype("the result", result, frozenset({dtypes.int8, dtypes.uint8, dtypes.int32}))
    return result


@primitive(work=one_pass)
def arange(start: Spec, step: Spec, *, length: int, dtype: DType) -> Spec:
    """start + step·i for i below `length`, worked out in the dtype of `start`, then cast."""
    require_same_dtype(start=start, step=step)
    require_dtype("start", start, dtypes.NUMERIC)
    require_shape("start", start, ())
    require_shape("step", step, ())
    return Spec(dtype, (length,))


@primitive(work=one_pass, takes_float8=True)
def concat(first: Spec, *rest: Spec, axis: int) -> Spec:
    """The inputs joined along `axis`."""
    require_axes(first, axis)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for position, x in enumerate(rest, 1):
        require_same_dtype(**{"arrays[0]": first, f"arrays[{position}]": x})
        if x.ndim != first.ndim or x.shape[:axis] != before or x.shape[axis + 1 :] != after:
            raise ValueError(
                f"arrays[{position}] has shape {x.shape}; "
                f"expected that of arrays[0], {first.shape}, on every axis but {axis}"
            )
    return Spec(first.dtype, (*before, sum(x.shape[axis] for x in (first, *rest)), *after))


def _require_inside(x: Spec, shape: Shape, strides: Shape, offset: int) -> None:
    window = strided(x.dtype, shape, strides)
    if window.size and (offset + window.lowest < 0 or offset + window.highest >= x.size):
        raise ValueError(
            f"shape {shape} with strides {strides} and offset {offset} "
            f"reaches outside the {x.size} elements of x"
        )


@primitive(work=one_pass, takes_float8=True)
def view(x: Spec, *, shape: Shape, strides: Shape, offset: int) -> Spec:
    """A strided window on the elements of `x` in row-major order.

    Every reshape, transpose, slice and broadcast is one of these to a transform. The client
    works views out itself, so this is never sent.
    """
    _require_inside(x, shape, strides, offset)
    return Spec(x.dtype, shape)


@primitive(work=one_pass, takes_float8=True)
def update_view(x: Spec, values: Spec, *, strides: Shape, offset: int) -> Spec:
    """A copy of `x` in which a `view` holds `values`: the pure form of a write."""
    require_same_dtype(x=x, values=values)
    _require_inside(x, values.shape, strides, offset)
    if strided(x.dtype, values.shape, strides).overlaps_itself():
        raise ValueError(f"strides {strides} name an element twice in shape {values.shape}")
    return x


@primitive(work=one_pass, writes=True, fuses=True, memory_format="same", takes_float8=True)
def copy_into(*tensors: Spec) -> tuple[Spec, ...]:
    """Write the second half of the inputs into the first half: the only impure primitive."""
    half, odd = divmod(len(tensors), 2)
    if odd or not half:
        raise ValueError(f"got {len(tensors)} inputs; expected targets, then as many sources")
    for target, source in zip(tensors[:half], tensors[half:], strict=True):
        require_same_dtype(target=target, source=source)
        require_shape("source", source, target.shape)
    return ()


@primitive(work=one_pass)
def checked_ids(ids: Spec, *, count: int) -> Spec:
    """`ids` as int64. One outside 0 to `count` - 1 fails the call: none counts from the end."""
    require_dtype("ids", ids, dtypes.INTEGRAL)
    return Spec(dtypes.int64, ids.shape)


@primitive(work=one_pass)
def checked_probabilities(x: Spec) -> Spec:
    """A copy of `x`. A value outside 0 to 1 fails the call, and so does NaN."""
    require_dtype("x", x, dtypes.FLOATING)
    return x


@primitive(work=one_pass)
def refuse_any(faults: Spec, *, message: str) -> Spec:
    """A copy of `faults`. If any is true, the call fails with `message`."""
    require_dtype("faults", faults, frozenset((dtypes.bool_,)))
    if len(message) > 400 or not message.isprintable():
        raise ValueError("message is not one line of at most 400 characters")
    return faults


@primitive(work=one_pass, takes_float8=True)
def frozen(x: Spec) -> Spec:
    """A copy of `x` that is a constant to every derivative."""
    return x
