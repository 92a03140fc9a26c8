import math

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.tensor import Tensor
from opwire.prims.layout import Shape, Spec
from opwire.transforms.reverse import transpose_rule
from opwire.transforms.rules.families import Tangents, bilinear, broadcasting

bilinear(prims.matmul)
broadcasting(prims.matmul)
broadcasting(prims.int8_matmul)


@transpose_rule(prims.matmul)
def _matmul_transpose(cotangent: Tensor, x1: Spec | Tensor, x2: Spec | Tensor) -> Tangents:
    if isinstance(x2, Tensor):
        return [_summed_product(cotangent, x2.mT, x1.shape), None]
    assert isinstance(x1, Tensor)
    return [None, _summed_product(x1.mT, cotangent, x2.shape)]


def _summed_product(left: Tensor, right: Tensor, shape: Shape) -> Tensor:
    """`left @ right`, summed down to `shape`.

    The summed axes join the contracted one, so no product is made for each element of the stack.
    """
    rank = max(left.ndim, right.ndim)
    if rank == 2:
        return bind(prims.matmul, left, right)
    left, right = (xp.expand_dims(x, range(rank - x.ndim)) for x in (left, right))
    stack = (1,) * (rank - len(shape)) + shape[:-2]
    summed = [axis for axis, extent in enumerate(stack) if extent == 1]
    kept = [axis for axis, extent in enumerate(stack) if extent != 1]
    depth = math.prod(left.shape[axis] for axis in (*summed, -1))
    left = left.transpose(*kept, -2, *summed, -1)
    right = right.transpose(*kept, *summed, -2, -1)
    left = left.reshape(*left.shape[: len(kept) + 1], depth)
    right = right.reshape(*right.shape[: len(kept)], depth, right.shape[-1])
    return bind(prims.matmul, left, right).reshape(shape)
