import math
from typing import Any

import numpy as np

from opwire import prims
from opwire.prims.layout import Shape
from opwire.prims.normalization import SoftmaxForm
from opwire_kernels.arrays import Array, store, widened
from opwire_kernels.reference.reduction import reduce_mean
from opwire_kernels.table import kernel, wide_copies


@kernel(prims.standardize, temporaries=wide_copies(3))
def standardize(
    x: Array, mean: Array, variance: Array, weight: Array, bias: Array, *, out: Array, eps: float
) -> None:
    store(out, (widened(x) - mean) / np.sqrt(variance + eps) * weight + bias)


@kernel(prims.normalize, temporaries=wide_copies(3))
def normalize(
    x: Array,
    weight: Array,
    bias: Array,
    *,
    out: tuple[Array, Array, Array],
    axes: Shape,
    eps: float,
    center: bool,
) -> None:
    result, mean, variance = out
    wide = widened(x)
    if center:
        reduce_mean(wide, out=mean, axes=axes)
    else:
        mean[...] = 0
    reduce_mean(np.square(wide - mean), out=variance, axes=axes)
    standardize(wide, mean, variance, weight, bias, out=result, eps=eps)


@kernel(prims.softmax, temporaries=wide_copies(3))
def softmax(x: Array, *, out: Array, axis: int, log: bool) -> None:
    wide = widened(x)
    shifted = wide - wide.max(axis, keepdims=True)  # keeps exp finite
    weights = np.exp(shifted)
    total = _total(weights, (axis,))
    store(out, shifted - np.log(total) if log else weights / total)


@kernel(prims.softmax_jacobian, temporaries=wide_copies(5))
def softmax_jacobian(t: Array, y: Array, *, out: Array, axis: int, form: SoftmaxForm) -> None:
    t, y = widened(t), widened(y)
    if form == "plain":
        store(out, y * (t - _total(t * y, (axis,))))
    elif form == "log":
        store(out, t - _total(t * np.exp(y), (axis,)))
    else:
        store(out, t - np.exp(y) * _total(t, (axis,)))


@kernel(prims.normalize_jacobian, temporaries=wide_copies(6))
def normalize_jacobian(
    t: Array,
    x: Array,
    mean: Array,
    variance: Array,
    weight: Array,
    *,
    out: Array,
    axes: Shape,
    eps: float,
    center: bool,
    transposed: bool,
) -> None:
    count = math.prod(x.shape[axis] for axis in axes)
    scale = 1 / np.sqrt(variance + eps)
    standardized = (widened(x) - mean) * scale
    t = widened(t) * weight if transposed else widened(t)
    projected = t - standardized * (_total(t * standardized, axes) / count)
    if center:
        projected -= _total(t, axes) / count
    store(out, projected * (scale if transposed else scale * weight))


@kernel(prims.standardize_transpose, temporaries=wide_copies(5))
def standardize_transpose(
    t: Array,
    x: Array,
    mean: Array,
    variance: Array,
    *,
    out: tuple[Array, Array],
    axes: Shape,
    eps: float,
) -> None:
    t = widened(t)
    store(out[0], _total(t * ((widened(x) - mean) / np.sqrt(variance + eps)), axes))
    store(out[1], _total(t, axes))


@kernel(prims.normalize_backward, temporaries=wide_copies(6))
def normalize_backward(
    *inputs: Array, out: tuple[Array, Array, Array], shared: Shape, **attrs: Any
) -> None:
    normalize_jacobian(*inputs, out=out[0], transposed=True, **attrs)
    standardize_transpose(*inputs[:4], out=out[1:], axes=shared, eps=attrs["eps"])


def _total(x: Array, axes: Shape) -> Array:
    return np.asarray(np.sum(x, axes, np.float64, keepdims=True), x.dtype)
