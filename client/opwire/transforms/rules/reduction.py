import math

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.array_api.views import sliced
from opwire.prims import dtypes
from opwire.prims.layout import Shape, Spec
from opwire.transforms.forward import jvp_rule
from opwire.transforms.reverse import transpose_rule
from opwire.transforms.rules.families import (
    Tangents,
    linear,
    or_zero,
    piecewise_linear,
    wide_jvp_rule,
)

linear(prims.reduce_sum)
linear(prims.reduce_mean)


@transpose_rule(prims.reduce_sum)
def _sum_transpose(cotangent: Tensor, x: Spec, *, axes: Shape) -> Tangents:
    return [xp.broadcast_to(cotangent, x.shape)]


@transpose_rule(prims.reduce_mean)
def _mean_transpose(cotangent: Tensor, x: Spec, *, axes: Shape) -> Tangents:
    count = math.prod(x.shape[axis] for axis in axes)
    share = wide(cotangent) / count  # the count may not fit 16 bits
    return [xp.broadcast_to(cast(share, x.dtype), x.shape)]


@piecewise_linear(prims.reduce_max)
@piecewise_linear(prims.reduce_min)
def _extreme_jvp(tangents: list[Tensor], x: Tensor, *, out: Tensor, axes: Shape) -> Tensor:
    """Ties share equally, and so do NaNs, which beat every number."""
    dtype, ties = dtypes.accumulator(x.dtype), (x == out) | (x != x)
    picked = xp.sum(xp.where(ties, tangents[0], 0), axes, dtype=dtype, keepdims=True)
    return cast(picked / xp.sum(ties, axes, dtype=dtype, keepdims=True), x.dtype)


@jvp_rule(prims.reduce_prod)
def _prod_jvp(tangents: list[Tensor], x: Tensor, *, out: Tensor, axes: Shape) -> Tensor | None:
    """The product rule on halves, again and again. It never divides, so zeros are no exception."""
    if not x.size:
        return None
    x, dx = (
        wide(xp.moveaxis(part, axes, range(len(axes)))).reshape(-1, out.size)
        for part in (x, tangents[0])
    )
    while half := len(x) // 2:
        left, right, odd = slice(half), slice(half, 2 * half), slice(2 * half, None)
        product, slope = x[left] * x[right], dx[left] * x[right] + x[left] * dx[right]
        if len(x) % 2:
            product, slope = xp.concat([product, x[odd]]), xp.concat([slope, dx[odd]])
        x, dx = product, slope
    return cast(dx, out.dtype).reshape(out.shape)


linear(prims.cumulative_sum)


@transpose_rule(prims.cumulative_sum)
def _cumulative_sum_transpose(cotangent: Tensor, x: Spec, *, axis: int) -> Tangents:
    return [xp.flip(xp.cumulative_sum(xp.flip(cotangent, axis), axis), axis)]


@wide_jvp_rule(prims.cumulative_prod, out_for=())
def _cumulative_prod_jvp(tangents: Tangents, x: Tensor, *, out: Tensor, axis: int) -> Tensor:
    # The product rule over spans that double. Dividing `out` by `x` would fail at zeros.
    dx, span = or_zero(tangents[0], x), 1
    while span < x.shape[axis]:
        earlier, later = sliced(x, axis, None, -span), sliced(x, axis, span, None)
        joined = sliced(dx, axis, None, -span) * later + earlier * sliced(dx, axis, span, None)
        dx = xp.concat([sliced(dx, axis, None, span), joined], axis)
        x = xp.concat([sliced(x, axis, None, span), earlier * later], axis)
        span *= 2
    return dx
