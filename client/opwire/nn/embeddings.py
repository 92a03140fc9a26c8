"""Functions of token or class numbers."""

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import integer
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, tensor
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.prims import dtypes
from opwire.prims.core import require_dtype, require_rank

__all__ = ["embedding", "one_hot"]


@api("nn")
def embedding(ids: TensorLike, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that `ids` name. The row at `padding_idx` gets no gradient."""
    ids, weight = tensor(ids, weight), tensor(weight, ids)
    require_rank("weight", weight.layout.spec, 2, 2)
    count = weight.shape[0]
    if padding_idx is not None and not -count <= integer("padding_idx", padding_idx) < count:
        raise ValueError(f"padding_idx is {padding_idx}; expected {-count} to {count - 1}")
    ids = bind(prims.checked_ids, ids, count=count)
    rows = bind(prims.gather, weight, ids, axis=0)
    if padding_idx is None:
        return rows
    frozen = bind(prims.frozen, weight[padding_idx])
    return xp.where((ids == padding_idx % count)[..., None], frozen, rows)


@api("nn")
def one_hot(ids: TensorLike, num_classes: int = -1) -> Tensor:
    """int64 rows with a 1 at each id. With -1 classes, waits to read the largest id."""
    ids, count = tensor(ids), integer("num_classes", num_classes)
    require_dtype("ids", ids.layout.spec, dtypes.INTEGRAL)
    if count < -1 or (count == -1 and not ids.size):
        raise ValueError(f"num_classes is {count}; expected a count, or -1 and at least one id")
    count = max(int(xp.max(ids)) + 1, 0) if count == -1 else count
    ids = bind(prims.checked_ids, ids, count=count)
    return cast(ids[..., None] == xp.arange(count, device=ids.device), dtypes.int64)
