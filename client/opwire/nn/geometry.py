"""The window arguments that convolution and pooling share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Concatenate, TypeAlias

from opwire.array_api.arguments import integers
from opwire.array_api.catalog import Parameters, Result, api
from opwire.array_api.tensor import Tensor
from opwire.prims.core import require_rank
from opwire.prims.layout import Shape
from opwire.prims.window import Padding

# One integer for all spatial axes, or one for each.
PerAxis: TypeAlias = int | Sequence[int]
# As `PerAxis`, or a (before, after) pair for each spatial axis.
PaddingLike: TypeAlias = int | Sequence[int | Sequence[int]]


def per_axis(name: str, value: Any, rank: int) -> Shape:
    values = (value,) if type(value) is int else integers(name, value)
    if len(values) not in (1, rank):
        raise ValueError(f"{name} is {value}; expected one integer, or {rank}")
    return values * (rank // len(values))


def padding_pairs(padding: Any, rank: int) -> Padding:
    if isinstance(padding, list | tuple) and len(padding) == rank:
        pairs = [per_axis("padding", amount, 2) for amount in padding]
        return tuple((before, after) for before, after in pairs)
    return tuple((amount, amount) for amount in per_axis("padding", padding, rank))


def same_padding(extents: Shape, kernel: Shape, stride: Shape, dilation: Shape) -> Padding:
    """Enough for ceil(extent / stride) outputs, with the odd element after."""
    totals = (
        max((taps - 1) * gap - (extent - 1) % max(step, 1), 0)
        for extent, taps, step, gap in zip(extents, kernel, stride, dilation, strict=True)
    )
    return tuple((total // 2, total - total // 2) for total in totals)


def order_like(x: Tensor) -> Shape | None:
    """The `order` that keeps the channels last in memory, if those of `x` are."""
    layout = x.layout
    last = not layout.contiguous and layout.strides[1] == 1 and layout.shape[1] > 1
    return (0, *range(2, x.ndim), 1) if last else None


def over_batch(x: Tensor, rank: int, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a function of (N, C, spatial...) to `x`, which may lack the batch axis."""
    require_rank("x", x.layout.spec, rank + 1, rank + 2)
    return function(x) if x.ndim == rank + 2 else function(x[None])[0]


def for_each_rank(
    function: Callable[Concatenate[int, Parameters], Result],
) -> list[Callable[Parameters, Result]]:
    """The public `name1d`, `name2d` and `name3d` of a `_name` that takes the rank first."""
    published = []
    for rank in (1, 2, 3):
        ranked: Any = partial(function, rank)
        ranked.__name__ = ranked.__qualname__ = f"{function.__name__[1:]}{rank}d"
        ranked.__doc__, ranked.__module__ = function.__doc__, function.__module__
        published.append(api("nn")(ranked))
    return published
