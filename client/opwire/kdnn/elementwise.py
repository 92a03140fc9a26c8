"""Operators that work element by element."""

from collections.abc import Sequence
from typing import Any

from opwire import prims
from opwire.array_api.arguments import real, require_choice
from opwire.array_api.catalog import api
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.kdnn.operands import (
    ALL_SIX,
    FLOATS,
    affine,
    alike,
    constant,
    laid_out_as,
    listed,
    operand,
    own_or_float32,
    require_repeats_to,
    result_dtype,
    summed,
    working,
)
from opwire.kdnn.tags import bind_as
from opwire.prims.dtypes import float32

__all__ = ["binary", "eltwise", "eltwise_backward", "prelu", "prelu_backward", "sum"]

_UNARY = {
    "abs": prims.abs,
    "exp": prims.exp,
    "log": prims.log,
    "sqrt": prims.sqrt,
    "tanh": prims.tanh,
    "logistic": prims.sigmoid,
}
_WITH_ALPHA = {"relu": prims.leaky_relu, "elu": prims.elu}
_DIFFERENTIABLE = _UNARY | _WITH_ALPHA
_BINARY = {
    "add": prims.add,
    "sub": prims.subtract,
    "minus": prims.subtract,
    "mul": prims.multiply,
    "multiply": prims.multiply,
    "div": prims.divide,
    "min": prims.minimum,
    "max": prims.maximum,
    "gt": prims.greater,
    "ge": prims.greater_equal,
    "lt": prims.less,
    "le": prims.less_equal,
    "ne": prims.not_equal,
    "eq": prims.equal,
}


@api("kdnn")
def eltwise(src: TensorLike, *, algorithm: str, alpha: float = 0.0, beta: float = 0.0) -> Tensor:
    """The function that `algorithm` names, of each element."""
    x = operand("src", src, FLOATS)
    require_choice("algorithm", algorithm, (*_DIFFERENTIABLE, "linear", "round"))
    alpha, beta = real("alpha", alpha), real("beta", beta)
    if algorithm == "linear":
        return affine(x, alpha, beta)
    if algorithm == "relu" and not alpha:
        return bind_as(x, prims.relu, x)
    if algorithm in _WITH_ALPHA:
        return bind_as(x, _WITH_ALPHA[algorithm], x, constant(alpha))
    return bind_as(x, _UNARY.get(algorithm, prims.round), x)


@api("kdnn")
def eltwise_backward(
    src: TensorLike, diff_dst: TensorLike, *, algorithm: str, alpha: float = 0.0, beta: float = 0.0
) -> Tensor:
    """The gradient of `eltwise`, from its input."""
    x = operand("src", src, FLOATS)
    t = alike("diff_dst", diff_dst, x)
    require_choice("algorithm", algorithm, (*_DIFFERENTIABLE, "linear"))
    alpha, _ = real("alpha", alpha), real("beta", beta)
    if algorithm == "linear":
        return laid_out_as(x, affine(t, alpha, -0.0))
    function = _DIFFERENTIABLE[algorithm].name
    return bind_as(x, prims.activation_jacobian, t, x, constant(alpha), function=function)


def _slopes(weights: TensorLike, x: Tensor) -> Tensor:
    slopes = operand("weights", weights, own_or_float32(x), x.ndim, x)
    require_repeats_to("weights", slopes.shape, x.shape)
    return slopes


@api("kdnn")
def prelu(src: TensorLike, weights: TensorLike) -> Tensor:
    """`src` where it is positive, else `src` times `weights`, which has the same rank."""
    x = operand("src", src, ALL_SIX)
    slopes = cast(_slopes(weights, x), float32)
    return laid_out_as(x, bind_as(x, prims.leaky_relu, *working(x.dtype, x), slopes))


@api("kdnn")
def prelu_backward(
    src: TensorLike, weights: TensorLike, diff_dst: TensorLike
) -> tuple[Tensor, Tensor]:
    """The gradients of `prelu`: (diff_src, diff_weights)."""
    x = operand("src", src, FLOATS)
    slopes, t = _slopes(weights, x), alike("diff_dst", diff_dst, x)
    diff_src = bind_as(x, prims.activation_jacobian, t, x, wide(slopes), function="leaky_relu")
    terms = bind_as(x, prims.multiply, bind_as(x, prims.minimum, wide(x), constant(0)), wide(t))
    axes = tuple(axis for axis, extent in enumerate(slopes.shape) if extent == 1)
    return diff_src, summed(terms, axes, slopes.dtype)


@api("kdnn")
def binary(src0: TensorLike, src1: TensorLike, *, algorithm: str, dst_dtype: Any = None) -> Tensor:
    """Arithmetic or a comparison, in float32. The ranks are equal, and extents of 1 repeat."""
    x = operand("src0", src0, ALL_SIX)
    y = operand("src1", src1, ALL_SIX, x.ndim, x)
    require_choice("algorithm", algorithm, tuple(_BINARY))
    dtype = result_dtype("dst_dtype", dst_dtype, x, ALL_SIX)
    if x.shape != y.shape:
        pairs = zip(x.shape, y.shape, strict=True)
        require_repeats_to("src1", y.shape, tuple(m if n == 1 else n for n, m in pairs))
    return laid_out_as(x, bind_as(x, _BINARY[algorithm], *working(dtype, x, y)), dtype)


@api("kdnn")
def sum(srcs: Sequence[TensorLike], *, scales: Sequence[float] | None = None) -> Tensor:
    """The sum of tensors of one shape and dtype, each times its scale."""
    first = operand("srcs[0]", listed(srcs)[0], FLOATS)
    terms = [first, *(alike(f"srcs[{i}]", x, first) for i, x in enumerate(srcs[1:], 1))]
    if scales is None:
        scales = [1.0] * len(terms)
    if not hasattr(scales, "__len__") or len(scales) != len(terms):
        raise ValueError(f"scales is {scales!r}; expected {len(terms)} numbers, as srcs has")
    factors = [real("scales", scale) for scale in scales]
    if len(terms) == 1:
        return affine(first, factors[0], -0.0)
    if factors != [1, 1]:
        pairs = zip(map(wide, terms), factors, strict=True)
        terms = [x if factor == 1 else affine(x, factor, -0.0) for x, factor in pairs]
    total = terms[0]
    for term in terms[1:]:
        total = bind_as(first, prims.add, total, term)
    return laid_out_as(first, total)
