"""Softmax and the normalisations. A first derivative is made of fused linear primitives alone."""

import math
from collections.abc import Sequence
from typing import Any

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind, bind_all
from opwire.array_api.promotion import cast, scalar, wide
from opwire.array_api.tensor import Tensor
from opwire.array_api.tracing import innermost, tensor_of
from opwire.prims.core import Primitive, broadcast_shapes
from opwire.prims.layout import Shape, Spec
from opwire.prims.normalization import SoftmaxForm
from opwire.transforms.batching import Batch, batch_rule
from opwire.transforms.forward import jvp_rule
from opwire.transforms.reverse import transpose_rule
from opwire.transforms.rules.families import Tangents, along_axes, or_zero, total, unbroadcast
from opwire.transforms.tape import Tape

_TRANSPOSED_FORMS = {"plain": "plain", "log": "log_transposed", "log_transposed": "log"}

along_axes(prims.softmax)
along_axes(prims.softmax_jacobian)


def _rounded(tangent: Tensor | None, like: Tensor) -> Tensor | None:
    return None if tangent is None else xp.broadcast_to(cast(tangent, like.dtype), like.shape)


@jvp_rule(prims.softmax)
def _softmax_jvp(tangents: list[Tensor], x: Tensor, *, out: Tensor, axis: int, log: bool) -> Tensor:
    return bind(prims.softmax_jacobian, *tangents, out, axis=axis, form="log" if log else "plain")


@transpose_rule(prims.softmax_jacobian)
def _softmax_jacobian_transpose(
    cotangent: Tensor, t: Spec, y: Tensor, *, axis: int, form: SoftmaxForm
) -> Tangents:
    return [
        bind(prims.softmax_jacobian, cotangent, y, axis=axis, form=_TRANSPOSED_FORMS[form]),
        None,
    ]


@jvp_rule(prims.softmax_jacobian)
def _softmax_jacobian_jvp(
    tangents: Tangents, t: Tensor, y: Tensor, *, out: Tensor, axis: int, form: SoftmaxForm
) -> Tensor | None:
    def summed(x: Tensor) -> Tensor:
        return xp.sum(x, axis, keepdims=True)

    dt, dy = tangents
    by_t = None if dt is None else bind(prims.softmax_jacobian, dt, y, axis=axis, form=form)
    if dy is None:
        return by_t
    t, y, dy = wide(t), wide(y), wide(dy)
    if form == "plain":
        by_y = dy * (t - summed(t * y)) - y * summed(t * dy)
    elif form == "log":
        by_y = summed(dy * (-t * xp.exp(y)))
    else:
        by_y = dy * (-xp.exp(y) * summed(t))
    return total(by_t, _rounded(by_y, out))


def _with_parameters(primitive: Primitive, full: int) -> None:
    """Batch a primitive whose first `full` inputs have one shape, to which the rest broadcast."""

    @batch_rule(primitive)
    def rule(batch: Batch, *inputs: Tensor, **attrs: Any) -> list[Tensor]:
        operands = batch.everywhere(*inputs)[:full]
        rank = operands[0].ndim
        for x, has_axis in zip(inputs[full:], batch.has_axis[full:], strict=True):
            operands.append(xp.expand_dims(x, range(1, 1 + rank - x.ndim)) if has_axis else x)
        for name in attrs.keys() & {"axes", "shared"}:
            attrs[name] = tuple(axis + 1 for axis in attrs[name])
        return bind_all(primitive, operands, attrs)


_with_parameters(prims.standardize, 1)
_with_parameters(prims.normalize, 1)
_with_parameters(prims.standardize_transpose, 2)
_with_parameters(prims.normalize_jacobian, 2)
_with_parameters(prims.normalize_backward, 2)


def _by_parameters(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    dweight: Tensor | None,
    dbias: Tensor | None,
    eps: float,
) -> Tensor | None:
    if dweight is None:
        return _rounded(dbias, x)
    return bind(prims.standardize, x, mean, variance, dweight, or_zero(dbias, dweight), eps=eps)


def _scaled(t: Tensor, variance: Tensor, weight: Tensor, eps: float) -> Tensor:
    nothing = scalar(0, weight.dtype)
    return bind(prims.standardize, t, nothing, variance, weight, nothing, eps=eps)


def _shared_axes(x: Tensor, *parameters: Tensor | Spec) -> Shape:
    shape = broadcast_shapes((1,) * x.ndim, *(parameter.shape for parameter in parameters))
    return tuple(axis for axis, extent in enumerate(shape) if extent == 1)


@jvp_rule(prims.standardize)
def _standardize_jvp(tangents: Tangents, *inputs: Tensor, out: Tensor, eps: float) -> Tensor | None:
    (dx, dmean, dvariance, dweight, dbias), (x, mean, variance, weight, _) = tangents, inputs
    # Moving the variance is like moving the weight, and moving the mean like moving the bias.
    if dvariance is not None:
        dweight = total(dweight, dvariance * (-0.5 * weight / (variance + eps)))
    if dmean is not None:
        dbias = total(dbias, dmean * (-weight * xp.rsqrt(variance + eps)))
    return total(
        None if dx is None else _scaled(dx, variance, weight, eps),
        _by_parameters(x, mean, variance, dweight, dbias, eps),
    )


@transpose_rule(prims.standardize)
def _standardize_transpose(
    cotangent: Tensor, x: Tensor | Spec, mean: Tensor, variance: Tensor, *affine: Any, eps: float
) -> Tangents:
    if isinstance(x, Spec):
        return [_scaled(cotangent, variance, affine[0], eps), None, None, None, None]
    attrs = {"axes": _shared_axes(x, *affine), "eps": eps}
    sums = bind_all(prims.standardize_transpose, [cotangent, x, mean, variance], attrs)
    return [None, None, None, *map(unbroadcast, sums, (parameter.shape for parameter in affine))]


@transpose_rule(prims.standardize_transpose)
def _standardize_transpose_transpose(
    cotangents: Tangents,
    t: Spec,
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    axes: Shape,
    eps: float,
) -> Tangents:
    return [_by_parameters(x, mean, variance, cotangents[0], cotangents[1], eps), None, None, None]


def _standardized_jvp(
    tangents: Tangents, x: Tensor, mean: Tensor, variance: Tensor, eps: float
) -> tuple[Tensor, Tensor | None]:
    """`x` standardized and wide, with its tangent."""
    dx, dmean, dvariance = tangents
    one, nothing = scalar(1, mean.dtype), scalar(0, mean.dtype)
    inputs = (wide(x), mean, variance, one, nothing)
    z = bind(prims.standardize, *inputs, eps=eps)
    moved = [None if dx is None else wide(dx), dmean, dvariance, None, None]
    return z, _standardize_jvp(moved, *inputs, out=z, eps=eps)


@jvp_rule(prims.standardize_transpose)
def _standardize_transpose_jvp(
    tangents: Tangents, t: Tensor, *inputs: Tensor, out: list[Tensor], axes: Shape, eps: float
) -> Tangents:
    dt, *moved = tangents
    by_weight = by_bias = None
    if dt is not None:
        attrs = {"axes": axes, "eps": eps}
        by_weight, by_bias = bind_all(prims.standardize_transpose, [dt, *inputs], attrs)
    if any(tangent is not None for tangent in moved):
        x, mean, variance = inputs
        _, dz = _standardized_jvp(moved, x, mean, variance, eps)
        assert dz is not None
        by_weight = total(by_weight, xp.sum(dz * wide(t), axes, keepdims=True))
    return [by_weight, by_bias]


@jvp_rule(prims.normalize)
def _normalize_jvp(
    tangents: Tangents, *inputs: Tensor, out: list[Tensor], axes: Shape, eps: float, center: bool
) -> Tangents:
    (dx, dweight, dbias), (x, weight, _), (_, mean, variance) = tangents, inputs, out
    if dx is None:
        return [_by_parameters(x, mean, variance, dweight, dbias, eps), None, None]
    point = (x, mean, variance, weight)
    moved = _normalized_jvp(dx, dweight, dbias, point, axes=axes, eps=eps, center=center)
    attrs = {"axes": axes, "eps": eps}
    weighted, plain = bind_all(prims.standardize_transpose, [dx, x, mean, variance], attrs)
    share = 1 / max(math.prod(x.shape[axis] for axis in axes), 1)
    dvariance = weighted * xp.sqrt(variance + eps) * (2 * share)
    return [moved, plain * share if center else None, dvariance]


def _normalized_jvp(
    dx: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
    point: Sequence[Tensor],
    **attrs: Any,
) -> Tensor | None:
    """The tangent of `normalize`'s result at (x, mean, variance, weight)."""
    x, mean, variance, _ = point
    if dx is not None and dweight is not None and isinstance(tape := innermost([dx]), Tape):
        # As one entry of a tape, all three gradients come from one call.
        bias = scalar(0, mean.dtype) if dbias is None else dbias
        inputs = [*map(tape.tracer_of, (dx, dweight, bias)), *point]
        (moved,) = tape.record("normalize", _normalize_vjp, inputs, attrs, [x.layout.spec])
        return tensor_of(moved, dx.buffer.context)
    return total(
        None
        if dx is None
        else bind(prims.normalize_jacobian, dx, *point, transposed=False, **attrs),
        _by_parameters(x, mean, variance, dweight, dbias, attrs["eps"]),
    )


def _normalize_vjp(
    cotangent: Tensor, x: Spec, weight: Spec, bias: Spec, *point: Tensor, **attrs: Any
) -> Tangents:
    attrs["shared"] = _shared_axes(cotangent, weight, bias)
    of_x, of_weight, of_bias = bind_all(prims.normalize_backward, [cotangent, *point], attrs)
    of_parameters = unbroadcast(of_weight, weight.shape), unbroadcast(of_bias, bias.shape)
    return [of_x, *of_parameters, *[None] * len(point)]


@transpose_rule(prims.normalize_backward)
def _normalize_backward_transpose(
    cotangents: Tangents, t: Spec, *point: Tensor, shared: Shape, **attrs: Any
) -> Tangents:
    dx, dweight, dbias = cotangents
    return [_normalized_jvp(dx, dweight, dbias, point, **attrs), *[None] * len(point)]


@jvp_rule(prims.normalize_backward)
def _normalize_backward_jvp(
    tangents: Tangents, *inputs: Tensor, out: list[Tensor], shared: Shape, **attrs: Any
) -> Tangents:
    return [
        _normalize_jacobian_jvp(tangents, *inputs, out=out[0], transposed=True, **attrs),
        *_standardize_transpose_jvp(
            tangents[:4], *inputs[:4], out=out[1:], axes=shared, eps=attrs["eps"]
        ),
    ]


@transpose_rule(prims.normalize_jacobian)
def _normalize_jacobian_transpose(
    cotangent: Tensor, t: Spec, *inputs: Tensor, transposed: bool, **attrs: Any
) -> Tangents:
    found = bind(prims.normalize_jacobian, cotangent, *inputs, transposed=not transposed, **attrs)
    return [found, None, None, None, None]


@jvp_rule(prims.normalize_jacobian)
def _normalize_jacobian_jvp(
    tangents: Tangents, t: Tensor, *inputs: Tensor, out: Tensor, **attrs: Any
) -> Tensor | None:
    def averaged(x: Tensor) -> Tensor:
        return xp.mean(x, attrs["axes"], keepdims=True)

    def jacobian(t: Tensor) -> Tensor:
        one = scalar(1, weight.dtype)
        return bind(prims.normalize_jacobian, t, wide(x), mean, variance, one, **attrs)

    (dt, dx, dmean, dvariance, dweight), (x, mean, variance, weight) = tangents, inputs
    eps, transposed, t = attrs["eps"], attrs["transposed"], wide(t)
    by_t = None if dt is None else bind(prims.normalize_jacobian, dt, *inputs, **attrs)
    by_weight = None
    if dweight is not None:
        by_weight = jacobian(dweight * t) if transposed else dweight * jacobian(t)
    by_point = None
    t = t * weight if transposed else t
    z, dz = _standardized_jvp([dx, dmean, dvariance], x, mean, variance, eps)
    if dz is not None:
        by_point = (dz * averaged(t * z) + z * averaged(t * dz)) * -xp.rsqrt(variance + eps)
        if dvariance is not None:
            by_point = by_point + dvariance * (jacobian(t) * (-0.5 / (variance + eps)))
        by_point = by_point if transposed else by_point * weight
    return total(by_t, _rounded(total(by_weight, by_point), out))
