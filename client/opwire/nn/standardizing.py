"""Normalisation's forward pass, gradients and running statistics, for every front end.

Callers check the arguments. Weights, biases and statistics are `wide`, and broadcast to `x`.
"""

import math
from collections.abc import Sequence
from typing import Any

from opwire import prims
from opwire.array_api.dispatch import bind, bind_all, copy_into, writing
from opwire.array_api.promotion import cast, scalar, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.layout import Shape


def normalized(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    given: Sequence[Tensor] = (),
    **attrs: Any,
) -> list[Tensor]:
    """The result, the mean and the variance. Those two are `given`, or else taken over `axes`."""
    dtype = dtypes.accumulator(x.dtype)
    weight = scalar(1, dtype) if weight is None else weight
    bias = scalar(0, dtype) if bias is None else bias
    if given:
        return [*bind_all(prims.standardize, [x, *given, weight, bias], attrs), *given]
    return bind_all(prims.normalize, [x, weight, bias], {"center": True, **attrs})


def gradients(
    operands: Sequence[Tensor],
    weight: Tensor | None,
    axes: Shape | None,
    shared: Shape,
    eps: float,
    wanted: tuple[bool, bool] = (True, True),
    **order: Any,
) -> list[Any]:
    """Those of x, the weight and the bias, from `operands`: the result's, x, mean and variance.

    With no `axes` the statistics were given. The parameters repeat along `shared`. `wanted` is
    for x and for the parameters; the others are None.
    """
    grad, x, _, variance = operands
    weight = scalar(1, dtypes.accumulator(x.dtype)) if weight is None else weight
    attrs, of_x = {"axes": axes, "eps": eps, "center": True, **order}, None
    if wanted[0] and axes is None:
        zero = scalar(0, weight.dtype)
        of_x = bind(prims.standardize, grad, zero, variance, weight, zero, eps=eps, **order)
    elif all(wanted):
        return bind_all(prims.normalize_backward, [*operands, weight], {**attrs, "shared": shared})
    elif wanted[0]:
        of_x = bind(prims.normalize_jacobian, *operands, weight, transposed=True, **attrs)
    if not wanted[1]:
        return [of_x, None, None]
    return [of_x, *bind_all(prims.standardize_transpose, operands, {"axes": shared, "eps": eps})]


def update_running(
    running: Sequence[Tensor | None], seen: Sequence[Tensor], count: int, momentum: float
) -> None:
    """Move the running mean and unbiased variance towards the statistics of `count` elements."""
    factors = (1, count / (count - 1) if count > 1 else math.nan)
    terms = zip(running, seen, factors, strict=True)
    if kept := [(old, new * (momentum * factor)) for old, new, factor in terms if old is not None]:
        with writing(kept[0][0]):
            moved = [cast(wide(old) * (1 - momentum) + new, old.dtype) for old, new in kept]
            copy_into([old for old, _ in kept], moved)
