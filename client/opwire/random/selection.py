"""Random choices among given things."""

import math
from typing import Any

import opwire.array_api as xp
from opwire import prims
from opwire.array_api import arguments
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.functions.creation import dtype_or
from opwire.array_api.promotion import floating
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.prims import dtypes
from opwire.prims.core import require_shape
from opwire.prims.layout import check_shape
from opwire.random.distributions import integers
from opwire.random.draws import Draw, Size, context_of
from opwire.random.keys import Seed, next_key
from opwire.runtime.context import Context

__all__ = ["categorical", "choice", "permutation"]


def _population(name: str, x: TensorLike, axis: int, context: Context) -> tuple[Tensor | None, int]:
    """The tensor to choose from, which is None for a range, and the number of choices."""
    if isinstance(x, list | tuple | range) or getattr(x, "shape", None):
        x = xp.asarray(x, device=context)
        return x, x.shape[arguments.wrap_axis(axis, x.shape)]
    return None, arguments.at_least(0, name, x)


def _picked(population: Tensor | None, positions: Tensor, axis: int, dtype: Any) -> Tensor:
    picked = positions if population is None else xp.take(population, positions, axis)
    return xp.astype(picked, dtype_or(dtype, picked.dtype), copy=False)


@api("random")
def permutation(
    x: TensorLike,
    axis: int = 0,
    *,
    dtype: Any = None,
    device: Context | None = None,
    seed: Seed = None,
) -> Tensor:
    """A copy of `x` shuffled along `axis`, or the numbers below an integer `x` in random order."""
    context = context_of(device, x)
    population, count = _population("x", x, axis, context)
    order = Draw(count, context, seed).sample("permutation", dtypes.int64)
    return _picked(population, order, axis, dtype)


@api("random")
def categorical(
    weights: TensorLike,
    count: int | None = None,
    *,
    replace: bool = True,
    dtype: Any = None,
    device: Context | None = None,
    seed: Seed = None,
) -> Tensor:
    """Positions on the last axis of `weights`, each as likely as its share of their sum.

    Each row gives one position, or else `count` of them along a last axis.
    """
    context = context_of(device, weights)
    weights = floating(xp.asarray(weights, device=context))
    drawn = 1 if count is None else arguments.integer("count", count)
    key = next_key(seed, context)
    positions = bind(prims.draw_indices, key, weights, count=drawn, replace=bool(replace))
    return _picked(None, positions[..., 0] if count is None else positions, 0, dtype)


@api("random")
def choice(
    a: TensorLike,
    size: Size = None,
    replace: bool = True,
    p: TensorLike | None = None,
    axis: int = 0,
    *,
    dtype: Any = None,
    device: Context | None = None,
    seed: Seed = None,
) -> Tensor:
    """Slices of `a` along `axis`, or numbers below an integer `a`, with relative weights `p`."""
    context = context_of(device, a, p)
    population, choices = _population("a", a, axis, context)
    shape = () if size is None else arguments.integers("size", size)
    check_shape(shape)
    count = math.prod(shape)
    if count > choices and not (replace and choices):
        raise ValueError(f"size is {size}; expected at most the {choices} choices in a")
    if p is not None:
        p = xp.asarray(p, device=context)
        require_shape("p", p.layout.spec, (choices,))
        positions = categorical(p, count, replace=replace, seed=seed)
    elif replace:
        positions = integers(max(choices, 1), size=count, device=context, seed=seed)
    elif count <= choices // prims.SUBSET_SPARSITY:
        positions = Draw(count, context, seed, n=choices).sample("subset", dtypes.int64)
    else:
        positions = permutation(choices, device=context, seed=seed)[:count].copy()
    return _picked(population, positions.reshape(shape), axis, dtype)
