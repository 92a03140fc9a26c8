"""Functions that join tensors."""

from collections.abc import Sequence

from opwire import prims
from opwire.array_api.arguments import wrap_axis
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import promoted
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.array_api.views import expand_dims, reshape

__all__ = ["concat", "stack"]

# Longer lists are joined in stages, which keeps each message small.
_MOST_AT_ONCE = 1024


def _tensors(arrays: Sequence[TensorLike]) -> list[Tensor]:
    if not len(arrays):
        raise ValueError("arrays is empty; expected at least one tensor")
    return promoted(*arrays)


@api()
def concat(arrays: Sequence[TensorLike], /, axis: int | None = 0) -> Tensor:
    """The arrays joined along an existing axis, or flattened and joined if `axis` is None."""
    parts = _tensors(arrays)
    if axis is None:
        parts, axis = [reshape(x, -1) for x in parts], 0
    axis = wrap_axis(axis, parts[0].shape)
    while len(parts) > _MOST_AT_ONCE:
        starts = range(0, len(parts), _MOST_AT_ONCE)
        parts = [bind(prims.concat, *parts[at : at + _MOST_AT_ONCE], axis=axis) for at in starts]
    return bind(prims.concat, *parts, axis=axis)


@api()
def stack(arrays: Sequence[TensorLike], /, axis: int = 0) -> Tensor:
    """Arrays of one shape, joined along a new axis."""
    parts = _tensors(arrays)
    shape = parts[0].shape
    for position, x in enumerate(parts):
        if x.shape != shape:
            raise ValueError(f"arrays[{position}] has shape {x.shape}; expected {shape}")
    axis = wrap_axis(axis, shape, added=1)
    return concat([expand_dims(x, axis) for x in parts], axis)
