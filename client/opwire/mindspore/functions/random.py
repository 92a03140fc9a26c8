"""Random tensors, and the seeds that they come from."""

import hashlib
import math
from functools import lru_cache
from typing import Any

import numpy as np

import opwire.array_api as xp
from opwire import nn, prims, random
from opwire.array_api.arguments import at_least, integers, wrap_axis
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, wide
from opwire.array_api.recording import recording_to
from opwire.array_api.tensor import Tensor
from opwire.mindspore.functions.promotion import as_type
from opwire.mindspore.functions.registry import (
    Floats,
    Integers,
    Ints,
    Operand,
    operator,
    require_ndim,
)
from opwire.prims import dtypes
from opwire.prims.core import broadcast_shapes
from opwire.prims.dtypes import DType, float32, int32

_global_seed: int | None = None
# Each seeding makes new generators, and a compiled program holds on to the old ones.
seedings = 0


def set_seed(seed: int) -> None:
    """Make every later draw of this process repeatable."""
    global _global_seed, seedings  # noqa: PLW0603
    _global_seed = at_least(0, "mindspore.set_seed: seed", seed)
    seedings += 1
    _advancing.cache_clear()
    np.random.seed(seed % 2**32)  # as MindSpore does; initialisers and datasets draw from it


def get_seed() -> int | None:
    return _global_seed


def _generator(*key: object) -> random.Generator:
    digest = hashlib.blake2b(repr((_global_seed, key)).encode(), digest_size=8).digest()
    return random.Generator(int.from_bytes(digest, "little"))


# Bounded, since a server's callers choose the seeds.
@lru_cache(maxsize=65536)
def _advancing(*key: object) -> random.Generator:
    with recording_to(None):  # it outlasts a trace, so a replay must not seed it again
        return _generator(*key)


def sequence(function: str, seed: int | None = None) -> random.Generator | None:
    """A source that goes on from the last call of `function` with this seed."""
    if seed is not None:
        return _advancing(function, at_least(0, "seed", seed))
    return None if _global_seed is None else _advancing(function)


def _fixed(function: str, seed: int | None, seed2: int = 0) -> random.Generator | None:
    """A source that starts afresh on each call, unless the seeds are zero."""
    seeds = at_least(0, "seed", seed or 0), at_least(0, "seed2", seed2)
    return _generator(function, *seeds) if any(seeds) else sequence(function)


def draw_options(shape: Ints, dtype: DType, source: Any, *operands: Any) -> dict[str, Any]:
    """The keywords of a draw whose shape broadcasts with its parameters."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    size = broadcast_shapes(integers("shape", shape), *(x.shape for x in tensors))
    device = tensors[0].device if tensors else None
    return {"size": size, "dtype": dtype, "seed": source, "device": device}


def _laplace(options: dict[str, Any]) -> Tensor:
    return random.exponential(**options) - random.exponential(**options)


@operator()
def standard_normal(shape: Ints, seed: int | None = 0, seed2: int = 0) -> Tensor:
    """float32 draws with mean 0 and variance 1. A seed gives the same ones on every call."""
    return random.normal(**draw_options(shape, float32, _fixed("normal", seed, seed2)))


@operator()
def standard_laplace(shape: Ints, seed: int | None = 0, seed2: int = 0) -> Tensor:
    """float32 Laplace draws with location 0 and scale 1."""
    return _laplace(draw_options(shape, float32, _fixed("laplace", seed, seed2)))


@operator()
def randn(*size: Any, dtype: DType = float32, seed: int | None = None) -> Tensor:
    """Standard normal draws, with the extents given one by one or as a tuple."""
    shape = size[0] if len(size) == 1 else size
    return random.normal(**draw_options(shape, dtype, sequence("randn", seed)))


@operator()
def rand(*size: Any, dtype: DType = float32, seed: int | None = None) -> Tensor:
    """Uniform draws from [0, 1), with the extents given one by one or as a tuple."""
    shape = size[0] if len(size) == 1 else size
    return random.random(**draw_options(shape, dtype, sequence("rand", seed)))


@operator()
def normal(shape: Ints, mean: Operand, stddev: Operand, seed: int | None = None) -> Tensor:
    """float32 normal draws."""
    noise = random.normal(**draw_options(shape, float32, sequence("normal", seed), mean, stddev))
    return as_type("mean", mean, float32) + as_type("stddev", stddev, float32) * noise


@operator()
def laplace(shape: Ints, mean: Operand, lambda_param: Operand, seed: int | None = None) -> Tensor:
    """float32 Laplace draws with scale `lambda_param`."""
    noise = _laplace(draw_options(shape, float32, sequence("laplace", seed), mean, lambda_param))
    return as_type("mean", mean, float32) + as_type("lambda_param", lambda_param, float32) * noise


@operator()
def uniform(
    shape: Ints, minval: Operand, maxval: Operand, seed: int | None = None, dtype: DType = float32
) -> Tensor:
    """Uniform draws from [minval, maxval), float32 or int32."""
    if dtype not in (float32, int32):
        raise TypeError(f"dtype is {dtype}; expected float32 or int32")
    options = draw_options(shape, dtype, sequence("uniform", seed), minval, maxval)
    return (random.integers if dtype == int32 else random.uniform)(minval, maxval, **options)


@operator()
def gamma(shape: Ints, alpha: Operand, beta: Operand, seed: int | None = None) -> Tensor:
    """float32 gamma draws with shape `alpha` and scale `beta`."""
    options = draw_options(shape, float32, sequence("gamma", seed), alpha, beta)
    return random.gamma(alpha, beta, **options)


@operator()
def random_gamma(
    shape: Ints | Tensor, alpha: Floats, seed: int | None = 0, seed2: int = 0
) -> Tensor:
    """Gamma draws of scale 1: `shape` of them for each element of `alpha`."""
    size = integers("shape", shape.tolist() if isinstance(shape, Tensor) else shape) + alpha.shape
    return random.gamma(
        alpha, **draw_options(size, alpha.dtype, _fixed("gamma", seed, seed2), alpha)
    )


@operator()
def poisson(shape: Ints, mean: Operand, seed: int | None = None) -> Tensor:
    """Poisson draws, as float32."""
    options = draw_options(shape, dtypes.int64, sequence("poisson", seed), mean)
    return cast(random.poisson(mean, **options), float32)


@operator()
def bernoulli(x: Tensor, p: Operand = 0.5, seed: int | None = -1) -> Tensor:
    """Ones with probability `p` and else zeros, in the shape and dtype of `x`."""
    source = sequence("bernoulli", None if seed == -1 else seed)
    return cast(random.bernoulli(p, x.shape, device=x.device, seed=source), x.dtype)


@operator()
def multinomial(
    inputs: Floats, num_sample: int, replacement: bool = True, seed: int | None = None
) -> Tensor:
    """int32 class numbers, drawn in proportion to the weights in each row."""
    require_ndim("inputs", inputs, 1, 2)
    count, source = at_least(1, "num_sample", num_sample), sequence("multinomial", seed)
    return cast(random.categorical(inputs, count, replace=replacement, seed=source), int32)


@operator()
def uniform_candidate_sampler(
    true_classes: Integers,
    num_true: int,
    num_sampled: int,
    unique: bool,
    range_max: int,
    seed: int = 0,
    remove_accidental_hits: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Ids below `range_max`, and how often each true class and each id is expected to be drawn.

    With `remove_accidental_hits`, no true class is drawn.
    """
    if true_classes.ndim != 2 or true_classes.shape[1] != num_true:
        raise ValueError(
            f"true_classes has shape {true_classes.shape}; expected (batch, {num_true})"
        )
    count, device = at_least(1, "num_sampled", num_sampled), true_classes.device
    pool: Any = at_least(1, "range_max", range_max)
    if remove_accidental_hits:
        pool = xp.arange(range_max, device=device)
        pool = pool[xp.isin(pool, true_classes, invert=True)]
    source = sequence("candidates", seed or None)
    ids = random.choice(pool, count, not unique, device=device, seed=source)
    return (
        cast(ids, true_classes.dtype),
        xp.full_like(true_classes, count / range_max, float32),
        xp.full_like(ids, count / range_max, float32),
    )


def dropped(x: Tensor, p: float, axes: int, seed: int | None = None) -> tuple[Tensor, Tensor]:
    """Zero whole slices over all but the first `axes` axes."""
    if not 0 <= p <= 1:
        raise ValueError(f"p is {p}; expected 0 to 1")
    shape = x.shape[:axes] + (1,) * (x.ndim - axes)
    draws = random.bernoulli(1 - p, shape, device=x.device, seed=sequence("dropout", seed))
    kept = xp.broadcast_to(cast(draws, dtypes.bool_), x.shape)
    return cast(xp.where(kept, wide(x) * (1 / (1 - p) if p < 1 else 0), 0), x.dtype), kept


@operator()
def dropout(x: Floats, p: float = 0.5, training: bool = True, seed: int | None = None) -> Tensor:
    """Zero each element with probability `p`, and scale up the others."""
    return dropped(x, p, x.ndim, seed)[0] if training else x


@operator()
def dropout2d(x: Floats, p: float = 0.5) -> tuple[Tensor, Tensor]:
    """Zero each NCHW plane with probability `p`: (output, mask of what was kept)."""
    require_ndim("x", x, 4)
    return dropped(x, p, 2)


@operator()
def dropout3d(x: Floats, p: float = 0.5) -> tuple[Tensor, Tensor]:
    """Zero each NCDHW volume with probability `p`: (output, mask of what was kept)."""
    require_ndim("x", x, 5)
    return dropped(x, p, 2)


@operator()
def gumbel_softmax(logits: Floats, tau: float = 1, hard: bool = False, dim: int = -1) -> Tensor:
    """A softmax of noisy logits. `hard` gives its one-hot peak, with the soft gradient."""
    if not 0 < tau < math.inf:
        raise ValueError(f"tau is {tau}; expected a positive number")
    scores, dim = wide(logits), wrap_axis(dim, logits.shape, name="dim")
    waits = random.exponential(**draw_options((), scores.dtype, sequence("gumbel"), scores))
    noise = xp.log(xp.maximum(waits, xp.finfo(scores.dtype).smallest_normal))
    soft = nn.softmax((scores - noise) / tau, dim)
    if hard:
        peak = xp.argmax(soft, dim, keepdims=True)
        hot = xp.scatter_along_axis(xp.zeros_like(soft), peak, 1, dim)
        soft = hot + (soft - bind(prims.frozen, soft))
    return cast(soft, logits.dtype)
