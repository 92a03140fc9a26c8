from typing import Any

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, scalar
from opwire.array_api.tensor import Tensor
from opwire.prims.dtypes import float64
from opwire.prims.layout import Shape
from opwire.transforms.batching import Batch, batch_rule
from opwire.transforms.forward import jvp_rule
from opwire.transforms.rules.families import Tangents, along_axes, no_derivative, or_zero


@jvp_rule(prims.draw)
def _draw_jvp(
    tangents: Tangents, key: Tensor, *parameters: Tensor, out: Tensor, **attrs: Any
) -> Tensor:
    distribution, changes = attrs["distribution"], list(map(or_zero, tangents[1:], parameters))
    zero, one = scalar(0, float64), scalar(1, float64)

    def noise(*standard: Tensor) -> Tensor:
        return bind(prims.draw, key, *standard, **(attrs | {"dtype": float64}))

    if distribution == "uniform":
        change = changes[0] + (changes[1] - changes[0]) * noise(zero, one)
    elif distribution == "normal":
        change = changes[0] + changes[1] * noise(zero, one)
    elif distribution == "exponential" or (distribution == "gamma" and tangents[1] is None):
        change = changes[-1] * noise(*parameters[:-1], one)
    else:
        raise TypeError(
            f"a {distribution} draw has no derivative in its first parameter; "
            "pass that through stop_gradient"
        )
    return cast(change, out.dtype)


@batch_rule(prims.draw)
def _draw_batch(
    batch: Batch, key: Tensor, *parameters: Tensor, shape: Shape, **attrs: Any
) -> Tensor:
    flagged = list(zip(parameters, batch.has_axis[1:], strict=True))
    rank = 1 + max([len(shape), *(x.ndim - has_axis for x, has_axis in flagged)])
    if batch.has_axis[0]:  # one stream, drawn from for the whole batch
        key, shape = key[0], (batch.size, *[1] * (rank - 1 - len(shape)), *shape)
    aligned = [xp.expand_dims(x, range(1, 1 + rank - x.ndim)) if has else x for x, has in flagged]
    return bind(prims.draw, key, *aligned, shape=shape, **attrs)


@batch_rule(prims.draw_indices)
def _draw_indices_batch(batch: Batch, key: Tensor, weights: Tensor, **attrs: Any) -> Tensor:
    if batch.has_axis[0]:
        key, weights = key[0], batch.everywhere(key, weights)[1]
    return bind(prims.draw_indices, key, weights, **attrs)


along_axes(prims.congruential_walk)
no_derivative(prims.congruential_walk, "it makes random numbers")
