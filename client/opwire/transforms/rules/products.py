import math
from collections.abc import Iterator, Sequence
from functools import reduce

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.functions.affine import wide_product
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.layout import Shape, Spec
from opwire.transforms.batching import Batch, batch_rule
from opwire.transforms.forward import jvp_rule
from opwire.transforms.reverse import transpose_rule
from opwire.transforms.rules.composite import composite
from opwire.transforms.rules.families import (
    Tangents,
    aligned,
    bilinear,
    broadcasting,
    no_batching,
    total,
    wide_jvp_rule,
    zero,
)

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


@jvp_rule(prims.biased_matmul)
def _biased_matmul_jvp(
    tangents: Tangents, x1: Tensor, x2: Tensor, bias: Tensor, *, out: Tensor
) -> Tensor | None:
    def product(left: Tensor, right: Tensor) -> Tensor:
        return bind(prims.matmul, cast(left, out.dtype), cast(right, out.dtype))

    dx1, dx2, dbias = tangents
    return total(
        None if dx1 is None else product(dx1, x2),
        None if dx2 is None else product(x1, dx2),
        None if dbias is None else xp.broadcast_to(dbias, out.shape),
    )


@batch_rule(prims.biased_matmul)
def _biased_matmul_batch(batch: Batch, x1: Tensor, x2: Tensor, bias: Tensor) -> Tensor:
    x1, x2, addend = aligned((x1, x2, bias), batch.has_axis)
    if not batch.has_axis[2]:
        return bind(prims.biased_matmul, x1, x2, bias)
    return cast(wide_product(x1, x2) + cast(addend, dtypes.float32), bias.dtype)


broadcasting(prims.addr)


def _product_terms(tangents: Tangents, factors: Sequence[Tensor]) -> Iterator[Tensor]:
    for position, tangent in enumerate(tangents):
        if tangent is not None:
            # The small factors first, so that only the last product fills the matrix.
            chosen = [*factors[:position], tangent, *factors[position + 1 :]]
            yield reduce(xp.multiply, sorted(chosen, key=lambda x: x.size))


@wide_jvp_rule(prims.addr, out_for=())
def _addr_jvp(tangents: Tangents, *inputs: Tensor, out: Tensor) -> Tensor | None:
    outer = _product_terms(tangents[:3], inputs[:3])
    return total(*outer, *_product_terms(tangents[3:], inputs[3:]))


no_batching(prims.csr_matmul, "put the batch among the columns of the dense matrix")


@composite(prims.csr_matmul)
def _csr_matmul(values: Tensor, indices: Tensor, pointers: Tensor, b: Tensor) -> Tensor:
    entries = xp.arange(values.size, dtype=pointers.dtype, device=pointers.device)
    rows = xp.searchsorted(pointers[1:], entries, side="right")
    nothing = zero(Spec(b.dtype, (pointers.size - 1, b.shape[1])))
    terms = values[:, None] * xp.take(b, indices, axis=0)
    return bind(prims.scatter, nothing, terms, rows, axis=0, mode="add")


bilinear(prims.grouped_matmul)
bilinear(prims.grouped_outer)


@transpose_rule(prims.grouped_matmul)
def _grouped_matmul_transpose(
    cotangent: Tensor, x1: Spec | Tensor, x2: Spec | Tensor, ends: Tensor, *, widens: bool
) -> Tangents:
    cotangent = cast(cotangent, x1.dtype)
    if isinstance(x2, Tensor):
        return [bind(prims.grouped_matmul, cotangent, x2.mT, ends, widens=False), None, None]
    assert isinstance(x1, Tensor)
    return [None, bind(prims.grouped_outer, x1, cotangent, ends, widens=False), None]


@transpose_rule(prims.grouped_outer)
def _grouped_outer_transpose(
    cotangent: Tensor, x1: Spec | Tensor, x2: Spec | Tensor, ends: Tensor, *, widens: bool
) -> Tangents:
    cotangent = cast(cotangent, x1.dtype)
    if isinstance(x2, Tensor):
        return [bind(prims.grouped_matmul, x2, cotangent.mT, ends, widens=False), None, None]
    assert isinstance(x1, Tensor)
    return [None, bind(prims.grouped_matmul, x1, cotangent, ends, widens=False), None]


def _in_own_group(x: Tensor, ends: Tensor) -> Tensor:
    """A copy of the rows of `x` for each group, with zeros for those of other groups."""
    before = xp.arange(len(x), device=x.device) < ends[:, None]
    own = before & (xp.cumulative_sum(before, 0) == 1)
    return xp.where(own[..., None], x, 0)


def _summable(x: Tensor) -> Tensor:
    return cast(x, dtypes.int32) if x.dtype is dtypes.int8 else wide(x)


@composite(prims.grouped_matmul)
def _grouped_matmul(x1: Tensor, x2: Tensor, ends: Tensor, *, widens: bool) -> Tensor:
    return xp.sum(_in_own_group(_summable(x1), ends) @ _summable(x2), 0)


@composite(prims.grouped_outer)
def _grouped_outer(x1: Tensor, x2: Tensor, ends: Tensor, *, widens: bool) -> Tensor:
    return _in_own_group(_summable(x1), ends).mT @ _in_own_group(_summable(x2), ends)


@composite(prims.add_grouped_outer)
def _add_grouped_outer(base: Tensor, *operands: Tensor, widens: bool) -> Tensor:
    return base + bind(prims.grouped_outer, *operands, widens=widens)
