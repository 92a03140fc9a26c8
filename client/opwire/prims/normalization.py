"""Primitives that rescale a tensor by statistics taken along its axes."""

from opwire.prims import dtypes
from opwire.prims.core import primitive, require_axes, require_broadcasts_to, require_dtype
from opwire.prims.layout import Shape, Spec
from opwire.prims.reduction import reduced_shape


def _require_parameters(x: Spec, **parameters: Spec) -> None:
    """Parameters broadcast to `x` and have the dtype it accumulates in."""
    require_dtype("x", x, dtypes.FLOATING)
    for name, parameter in parameters.items():
        require_dtype(name, parameter, frozenset({dtypes.accumulator(x.dtype)}))
        require_broadcasts_to(name, parameter, x.shape)


@primitive
def standardize(
    x: Spec, mean: Spec, variance: Spec, weight: Spec, bias: Spec, *, eps: float
) -> Spec:
    """(x - mean) / sqrt(variance + eps) · weight + bias, with the statistics given."""
    _require_parameters(x, mean=mean, variance=variance, weight=weight, bias=bias)
    return x


@primitive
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


@primitive
def softmax(x: Spec, *, axis: int, log: bool) -> Spec:
    """exp(x) / sum(exp(x)) along `axis`, or its logarithm."""
    require_dtype("x", x, dtypes.FLOATING)
    require_axes(x, axis)
    return x
