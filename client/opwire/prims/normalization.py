"""Primitives that rescale a tensor by statistics taken along its axes."""

from typing import Literal, TypeAlias

from opwire.prims import dtypes
from opwire.prims.core import (
    Kind,
    primitive,
    require_axes,
    require_broadcasts_to,
    require_dtype,
    require_same_dtype,
    require_shape,
)
from opwire.prims.layout import Shape, Spec
from opwire.prims.reduction import reduced_shape
from opwire.prims.work import one_pass

SoftmaxForm: TypeAlias = Literal["plain", "log", "log_transposed"]


def _require_parameters(x: Spec, **parameters: Spec) -> None:
    """Parameters broadcast to `x` and have the dtype it accumulates in."""
    require_dtype("x", x, dtypes.FLOATING)
    for name, parameter in parameters.items():
        require_dtype(name, parameter, frozenset({dtypes.accumulator(x.dtype)}))
        require_broadcasts_to(name, parameter, x.shape)


@primitive(kind=Kind.ELEMENTWISE, fuses=True, memory_format="same")
def standardize(
    x: Spec, mean: Spec, variance: Spec, weight: Spec, bias: Spec, *, eps: float
) -> Spec:
    """(x - mean) / sqrt(variance + eps) · weight + bias, with the statistics given."""
    _require_parameters(x, mean=mean, variance=variance, weight=weight, bias=bias)
    return x


@primitive(work=one_pass, in_place=[(), (), ()])
def normalize(
    x: Spec, weight: Spec, bias: Spec, *, axes: Shape, eps: float, center: bool
) -> tuple[Spec, Spec, Spec]:
    """`standardize` by the mean and biased variance over `axes`, which are returned too.

    Without `center` the mean is taken to be zero, which makes it the RMS norm.
    """
    _require_parameters(x, weight=weight, bias=bias)
    require_axes(x, *axes)
    statistic = Spec(dtypes.accumulator(x.dtype), reduced_shape(x.shape, axes))
    return x, statistic, statistic


@primitive(work=one_pass, in_place=[{0}])
def softmax(x: Spec, *, axis: int, log: bool) -> Spec:
    """exp(x) / sum(exp(x)) along `axis`, or its logarithm."""
    require_dtype("x", x, dtypes.FLOATING)
    require_axes(x, axis)
    return x


def _require_alike(x: Spec, t: Spec) -> None:
    require_same_dtype(x=x, t=t)
    require_shape("t", t, x.shape)


@primitive(work=one_pass, in_place=[{0, 1}])
def softmax_jacobian(t: Spec, y: Spec, *, axis: int, form: SoftmaxForm) -> Spec:
    """The Jacobian of `softmax` at its result `y`, times `t`. Sums run along `axis`.

    "plain" is y · (t - Σ t·y), which is its own transpose. With `log` it is t - Σ t·exp(y),
    whose transpose is t - exp(y) · Σ t.
    """
    require_dtype("y", y, dtypes.FLOATING)
    _require_alike(y, t)
    require_axes(y, axis)
    return y


@primitive(work=one_pass)
def normalize_jacobian(
    t: Spec,
    x: Spec,
    mean: Spec,
    variance: Spec,
    weight: Spec,
    *,
    axes: Shape,
    eps: float,
    center: bool,
    transposed: bool,
) -> Spec:
    """The Jacobian of `normalize` in `x`, times `t`: weight · J(t), or `transposed`, J(weight · t).

    With r = 1 / sqrt(variance + eps), z = (x - mean) · r and averages over `axes`,
    J(t) = r · (t - avg(t) - z · avg(t·z)). Without `center`, avg(t) is left out.
    """
    _require_parameters(x, mean=mean, variance=variance, weight=weight)
    _require_alike(x, t)
    require_axes(x, *axes)
    require_broadcasts_to("mean", mean, reduced_shape(x.shape, axes))
    require_broadcasts_to("variance", variance, reduced_shape(x.shape, axes))
    return x


@primitive(work=one_pass)
def standardize_transpose(
    t: Spec, x: Spec, mean: Spec, variance: Spec, *, axes: Shape, eps: float
) -> tuple[Spec, Spec]:
    """The transpose of `standardize` in a weight and a bias that are broadcast along `axes`.

    That is Σ t · (x - mean) / sqrt(variance + eps), and Σ t.
    """
    _require_parameters(x, mean=mean, variance=variance)
    _require_alike(x, t)
    require_axes(x, *axes)
    parameter = Spec(dtypes.accumulator(x.dtype), reduced_shape(x.shape, axes))
    return parameter, parameter


@primitive(work=one_pass)
def normalize_backward(
    t: Spec,
    x: Spec,
    mean: Spec,
    variance: Spec,
    weight: Spec,
    *,
    axes: Shape,
    shared: Shape,
    eps: float,
    center: bool,
) -> tuple[Spec, Spec, Spec]:
    """The gradients of `normalize` in `x`, and in a weight and a bias that repeat along `shared`.

    They are the transposed `normalize_jacobian` and `standardize_transpose`, from one reading.
    """
    operands = (t, x, mean, variance)
    of_x = normalize_jacobian.rule(
        *operands, weight, axes=axes, eps=eps, center=center, transposed=True
    )
    return of_x, *standardize_transpose.infer(operands, {"axes": shared, "eps": eps})  # type: ignore[return-value]
