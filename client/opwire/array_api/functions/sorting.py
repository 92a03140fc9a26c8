"""Functions that order elements. NaN counts as the largest value."""

from typing import NamedTuple, get_args

from opwire import prims
from opwire.array_api.arguments import integer, require_choice, wrap_axis
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind, bind_all, writing
from opwire.array_api.functions.gathering import take
from opwire.array_api.promotion import promoted, tensor
from opwire.array_api.tensor import Tensor, TensorLike, tensor_method
from opwire.array_api.views import along, reshape
from opwire.prims.core import require_rank, require_shape
from opwire.prims.sorting import Side

__all__ = ["argsort", "searchsorted", "sort", "top_k"]


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


@api()
def sort(
    x: Tensor, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """A copy in order along `axis`, or flattened and in order if `axis` is None."""
    x, axis = along(tensor(x), axis)
    return bind(prims.sort, x, axis=axis, descending=bool(descending))


@api()
def argsort(
    x: Tensor, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """The positions that sort `x` along `axis`. Equal elements always keep their order."""
    x, axis = along(tensor(x), axis)
    return bind(prims.argsort, x, axis=axis, descending=bool(descending), count=x.shape[axis])


@api()
def top_k(x: Tensor, k: int, /, axis: int = -1, *, largest: bool = True) -> TopK:
    """The `k` largest, or smallest, values along `axis` and their positions, best first.

    Of equal values, the earlier goes first.
    """
    x, k = tensor(x), integer("k", k)
    axis = wrap_axis(axis, x.shape)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"k is {k}; expected 0 to {x.shape[axis]}, the extent of axis {axis}")
    return TopK(
        *bind_all(prims.top_k, [x], {"axis": axis, "descending": bool(largest), "count": k})
    )


@api()
def searchsorted(
    x1: Tensor, x2: TensorLike, /, side: Side = "left", sorter: TensorLike | None = None
) -> Tensor:
    """Where each element of `x2` would go in the vector `x1`, which ascends, or `sorter` sorts."""
    require_choice("side", side, get_args(Side))
    ordered, wanted = promoted(x1, x2)
    require_rank("x1", ordered.layout.spec, 1, 1)
    if sorter is not None:
        sorter = tensor(sorter, ordered)
        require_shape("sorter", sorter.layout.spec, ordered.shape)
        ordered = take(ordered, bind(prims.checked_ids, sorter, count=len(ordered)))
    return reshape(bind(prims.searchsorted, ordered, reshape(wanted, -1), side=side), wanted.shape)


@tensor_method("sort")
def sort_in_place(self: Tensor, axis: int = -1, *, descending: bool = False) -> None:
    """Sort in place."""
    with writing(self):
        self[...] = sort(self, axis, descending=descending)
