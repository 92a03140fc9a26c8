"""Convolution, pooling and patches. Each family is closed under differentiation."""

from typing import Any, TypeAlias

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.tensor import Tensor
from opwire.nn.geometry import order_like
from opwire.prims.core import Primitive
from opwire.prims.layout import Shape, Spec
from opwire.transforms.batching import Batch, batch_rule
from opwire.transforms.forward import jvp_rule
from opwire.transforms.reverse import transpose_rule
from opwire.transforms.rules.families import (
    Tangents,
    bilinear,
    by_sample,
    empty_batch,
    image_transposes,
    linear_in,
    merged,
    piecewise_linear,
    split,
    total,
)

Operand: TypeAlias = Tensor | Spec


def _convolution(primitive: Primitive) -> None:
    @jvp_rule(primitive)
    def jvp(
        tangents: Tangents, x: Tensor, weight: Tensor, *_: Tensor, out: Tensor, **attrs: Any
    ) -> Tensor | None:
        dx, dweight, dbias = [*tangents, None][:3]
        if dbias is not None:
            dbias = xp.broadcast_to(xp.expand_dims(dbias, range(1, out.ndim - 1)), out.shape)
        return total(
            None if dx is None else bind(primitive, dx, weight, **attrs),
            None if dweight is None else bind(primitive, x, dweight, **attrs),
            dbias,
        )

    @batch_rule(primitive)
    def batched(batch: Batch, *inputs: Tensor, groups: int, **attrs: Any) -> Tensor:
        if not batch.size:
            return empty_batch(primitive, batch, *inputs, groups=groups, **attrs)[0]
        if not any(batch.has_axis[1:]):
            result = bind(primitive, merged(inputs[0]), *inputs[1:], groups=groups, **attrs)
            return split(result, *inputs[0].shape[:2])
        # Each element of the batch gets groups of its own.
        x, *parameters = batch.everywhere(*inputs)
        operands = (merged(x, 1), *map(merged, parameters))
        result = bind(primitive, *operands, groups=groups * batch.size, **attrs)
        return split(result, batch.size, result.shape[1] // batch.size, 1)


_convolution(prims.conv)
_convolution(prims.conv_transpose)
bilinear(prims.conv_weight_gradient)


@batch_rule(prims.conv_weight_gradient)
def _weight_gradient_batch(batch: Batch, *inputs: Tensor, groups: int, **attrs: Any) -> Tensor:
    if not batch.size:
        return empty_batch(prims.conv_weight_gradient, batch, *inputs, groups=groups, **attrs)[0]
    x, y = (merged(operand, 1) for operand in batch.everywhere(*inputs))
    result = bind(prims.conv_weight_gradient, x, y, groups=groups * batch.size, **attrs)
    return split(result, batch.size, len(result) // batch.size)


def _solved(x: Operand, weight: Operand, y: Operand, **attrs: Any) -> Tensor:
    """The derivative of Σ y · conv(x, weight) in the one of the three that is a `Spec`."""
    if isinstance(x, Spec):
        assert isinstance(y, Tensor) and isinstance(weight, Tensor)
        return bind(
            prims.conv_transpose, y, weight, extents=x.shape[2:], order=order_like(y), **attrs
        )
    if isinstance(weight, Spec):
        assert isinstance(y, Tensor)
        return bind(prims.conv_weight_gradient, x, y, window=weight.shape[2:], **attrs)
    return bind(prims.conv, x, weight, order=order_like(x), **attrs)


def _for_unknown(cotangent: Tensor, *inputs: Operand) -> Tangents:
    return [cotangent if isinstance(x, Spec) else None for x in inputs]


@transpose_rule(prims.conv)
def _conv_transpose(cotangent: Tensor, x: Operand, weight: Operand, **attrs: Any) -> Tangents:
    return _for_unknown(_solved(x, weight, cotangent, **attrs), x, weight)


@transpose_rule(prims.conv_transpose)
def _conv_transpose_transpose(
    cotangent: Tensor, y: Operand, weight: Operand, *, extents: Shape, **attrs: Any
) -> Tangents:
    return _for_unknown(_solved(cotangent, weight, y, **attrs), y, weight)


@transpose_rule(prims.conv_weight_gradient)
def _weight_gradient_transpose(
    cotangent: Tensor, x: Operand, y: Operand, *, window: Shape, **attrs: Any
) -> Tangents:
    return _for_unknown(_solved(x, cotangent, y, **attrs), x, y)


def _routing(primitive: Primitive, transposed: Primitive) -> None:
    """The first input only chooses the route, and the second is carried along it."""
    by_sample(primitive)
    linear_in(1, primitive)

    @transpose_rule(primitive)
    def transpose(cotangent: Tensor, x: Tensor, _: Spec, **attrs: Any) -> Tangents:
        return [None, bind(transposed, x, cotangent, **attrs)]


_routing(prims.max_pool_gather, prims.max_pool_scatter)
_routing(prims.max_pool_scatter, prims.max_pool_gather)
by_sample(prims.max_pool)
by_sample(prims.adaptive_argmax)


@piecewise_linear(prims.max_pool)
def _max_pool_jvp(tangents: list[Tensor], x: Tensor, *, out: Tensor, **attrs: Any) -> Tensor:
    return bind(prims.max_pool_gather, x, *tangents, **attrs)


image_transposes(prims.avg_pool, prims.avg_pool_transpose)
image_transposes(prims.im2col, prims.col2im)
