import numpy as np

from opwire import prims
from opwire.prims.layout import Shape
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
    total = weights.sum(axis, np.float64, keepdims=True).astype(wide.dtype)
    store(out, shifted - np.log(total) if log else weights / total)
