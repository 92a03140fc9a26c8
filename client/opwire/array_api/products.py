"""Matrix and tensor products."""

from opwire import prims
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import promoted
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.array_api.views import reshape
from opwire.prims.core import require_rank

__all__ = ["matmul"]


@api()
def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The matrix product. Leading axes broadcast; a vector is a row on the left, else a column."""
    left, right = promoted(x1, x2)
    if left.ndim > 1 and right.ndim > 1:
        return bind(prims.matmul, left, right)
    require_rank("x1", left.layout.spec, 1)
    require_rank("x2", right.layout.spec, 1)
    rows, columns = left.shape[-2:-1], right.shape[1:][-1:]
    product = bind(prims.matmul, left if rows else left[None], right if columns else right[:, None])
    return reshape(product, (*product.shape[:-2], *rows, *columns))
