"""Samples of the common distributions.

Parameters may be tensors, and broadcast to `size`. `seed` is an integer or a `Generator`.
"""

from typing import Any

import numpy as np

import opwire.array_api as xp
from opwire.array_api.arguments import integer
from opwire.array_api.catalog import api
from opwire.array_api.functions.creation import dtype_or
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.random.draws import Draw, Size
from opwire.random.keys import Seed
from opwire.runtime.context import Context

__all__ = [
    "bernoulli", "exponential", "gamma", "integers", "multinomial", "normal", "poisson", "rand",
    "randint", "randn", "random", "standard_normal", "uniform",
]  # fmt: skip


@api("random")
def uniform(
    low: TensorLike = 0.0,
    high: TensorLike = 1.0,
    size: Size = None,
    *,
    dtype: Any = None,
    device: Context | None = None,
    seed: Seed = None,
) -> Tensor:
    """Numbers from `low` up to but not including `high`, even once rounded to `dtype`."""
    draw = Draw(size, device, seed, low=low, high=high)
    return draw.sample("uniform", dtype_or(dtype, dtypes.float64))


@api("random")
def random(
    size: Size = None, *, dtype: Any = None, device: Context | None = None, seed: Seed = None
) -> Tensor:
    """Numbers from 0 up to but not including 1."""
    return uniform(size=size, dtype=dtype, device=device, seed=seed)


@api("random")
def rand(
    *shape: int, dtype: Any = None, device: Context | None = None, seed: Seed = None
) -> Tensor:
    """`random`, with each extent as an argument."""
    return random(shape, dtype=dtype, device=device, seed=seed)


@api("random")
def standard_normal(
    size: Size = None, *, dtype: Any = None, device: Context | None = None, seed: Seed = None
) -> Tensor:
    """Normal numbers with mean 0 and standard deviation 1."""
    return normal(size=size, dtype=dtype, device=device, seed=seed)


@api("random")
def randn(
    *shape: int, dtype: Any = None, device: Context | None = None, seed: Seed = None
) -> Tensor:
    """`standard_normal`, with each extent as an argument."""
    return standard_normal(shape, dtype=dtype, device=device, seed=seed)


@api("random")
def normal(
    loc: TensorLike = 0.0,
    scale: TensorLike = 1.0,
    size: Size = None,
    *,
    dtype: Any = None,
    device: Context | None = None,
    seed: Seed = None,
) -> Tensor:
    """Normal numbers with mean `loc` and standard deviation `scale`."""
    draw = Draw(size, device, seed, loc=loc, scale=scale)
    return draw.sample("normal", dtype_or(dtype, dtypes.float64))


@api("random")
def exponential(
    scale: TensorLike = 1.0,
    size: Size = None,
    *,
    dtype: Any = None,
    device: Context | None = None,
    seed: Seed = None,
) -> Tensor:
    """Exponential numbers with mean `scale`."""
    draw = Draw(size, device, seed, scale=scale)
    return draw.sample("exponential", dtype_or(dtype, dtypes.float64))


@api("random")
def gamma(
    shape: TensorLike,
    scale: TensorLike = 1.0,
    size: Size = None,
    *,
    dtype: Any = None,
    device: Context | None = None,
    seed: Seed = None,
) -> Tensor:
    """Gamma numbers with mean shape · scale."""
    draw = Draw(size, device, seed, shape=shape, scale=scale)
    return draw.sample("gamma", dtype_or(dtype, dtypes.float64))


@api("random")
def poisson(
    lam: TensorLike = 1.0,
    size: Size = None,
    *,
    dtype: Any = None,
    device: Context | None = None,
    seed: Seed = None,
) -> Tensor:
    """Poisson counts with mean `lam`."""
    return Draw(size, device, seed, lam=lam).sample("poisson", dtype_or(dtype, dtypes.int64))


@api("random")
def bernoulli(
    p: TensorLike = 0.5,
    size: Size = None,
    *,
    dtype: Any = None,
    device: Context | None = None,
    seed: Seed = None,
) -> Tensor:
    """True, or 1 in another dtype, with probability `p`."""
    return Draw(size, device, seed, p=p).sample("bernoulli", dtype_or(dtype, dtypes.bool_))


@api("random")
def multinomial(
    n: int,
    pvals: TensorLike,
    size: Size = None,
    *,
    dtype: Any = None,
    device: Context | None = None,
    seed: Seed = None,
) -> Tensor:
    """How many of `n` trials end in each outcome. `pvals` has the outcomes on its last axis."""
    draw = Draw(size, device, seed, n=integer("n", n), pvals=pvals, outcomes="pvals")
    return draw.sample("multinomial", dtype_or(dtype, dtypes.int64))


def _bound(name: str, value: TensorLike, dtype: DType, *, less: int = 0) -> TensorLike:
    """`value - less`, once it is known to fit `dtype`."""
    if isinstance(value, Tensor):
        if value.dtype not in dtypes.INTEGRAL or not np.can_cast(value.dtype, dtype):
            raise TypeError(f"{name} has dtype {value.dtype}; expected integers that fit {dtype}")
        if less and xp.any(value == np.iinfo(value.dtype).min):
            raise ValueError(f"{name} holds the least {value.dtype}; expected values above low")
        return value - less
    if not isinstance(value, int) and np.asarray(value).dtype.kind not in "iu":
        raise TypeError(f"{name} is {value!r}; expected integers")
    bound = np.asarray(np.asarray(value, object) - less)
    lowest, highest = (
        (0, 1) if dtype is dtypes.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    if np.any((bound < lowest) | (bound > highest)):
        raise ValueError(f"{name} is {value}; expected a range of numbers that fit {dtype}")
    return bound.astype(dtype) if bound.ndim else int(bound)


@api("random")
def integers(
    low: TensorLike,
    high: TensorLike | None = None,
    size: Size = None,
    *,
    endpoint: bool = False,
    dtype: Any = None,
    device: Context | None = None,
    seed: Seed = None,
) -> Tensor:
    """Integers from `low` up to `high`, or from 0 up to `low`. `endpoint` includes the top."""
    dtype = dtype_or(dtype, dtypes.int64)
    if dtype not in dtypes.INTEGRAL | dtypes.BOOLEAN:
        raise TypeError(f"dtype is {dtype}; expected an integer dtype or bool")
    if high is None:
        low, high = 0, low
    if isinstance(low, int) and isinstance(high, int) and low >= high + endpoint:
        raise ValueError(f"low is {low} and high is {high}; expected a range that is not empty")
    low, high = _bound("low", low, dtype), _bound("high", high, dtype, less=int(not endpoint))
    return Draw(size, device, seed, low=low, high=high).sample("integers", dtype)


@api("random")
def randint(
    low: TensorLike,
    high: TensorLike | None = None,
    size: Size = None,
    *,
    dtype: Any = None,
    device: Context | None = None,
    seed: Seed = None,
) -> Tensor:
    """`integers`, under NumPy's older name."""
    return integers(low, high, size, dtype=dtype, device=device, seed=seed)
