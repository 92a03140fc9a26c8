"""Dropout."""

import opwire.array_api as xp
from opwire.array_api.catalog import api
from opwire.array_api.promotion import cast, floating
from opwire.array_api.tensor import Tensor
from opwire.nn.precision import widened
from opwire.random import bernoulli
from opwire.random.keys import Seed

__all__ = ["dropout"]


@api("nn")
def dropout(x: Tensor, p: float = 0.5, training: bool = True, *, seed: Seed = None) -> Tensor:
    """In training, zero each element with probability `p` and divide the rest by 1 - p."""
    if not 0 <= p <= 1:
        raise ValueError(f"p is {p}; expected a probability from 0 to 1")
    if not training or p == 0:
        return floating(x).copy()
    dtype, (x,) = widened(x)
    kept = bernoulli(1 - float(p), x.shape, device=x.device, seed=seed)
    return cast(xp.where(kept, x, 0) / (1 - float(p) or 1), dtype)
