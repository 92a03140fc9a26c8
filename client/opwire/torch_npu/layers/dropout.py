"""The dropouts, and random choice."""

import math
from collections.abc import Sequence

import numpy as np

import opwire.array_api as xp
from opwire import nn, prims, random
from opwire.array_api.arguments import at_least, integer, integers, real, wrap_axis
from opwire.array_api.conversion import constant
from opwire.array_api.dispatch import bind, writing
from opwire.array_api.promotion import cast, tensor, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.random import keys
from opwire.runtime.context import Context
from opwire.torch_npu.operands import of_kind, probability, target
from opwire.torch_npu.signatures import operator
from opwire.torch_npu.tensors.bits import flags_of, packed

__all__ = [
    "_npu_dropout",
    "_npu_dropout_gen_mask",
    "_npu_dropout_inplace",
    "dropout_with_byte_mask",
    "npu_dropoutV2",
    "npu_dropout_do_mask",
    "npu_dropout_with_add_softmax",
    "npu_random_choice_with_mask",
]

_WALK = {"factor": 509.0, "increment": math.sqrt(2), "modulus": 1023.0}
_STATE_ROTATION = 8
_MASK_BYTES_MULTIPLE = 16


def _dropped(x: Tensor, kept: Tensor, p: float) -> Tensor:
    return cast(xp.where(kept, wide(x), 0) / (1 - p or 1), x.dtype)


@operator()
def _npu_dropout(self: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """Dropout, and a set bit for each element kept. `opwire.random.seed` makes it repeatable."""
    self, p = of_kind("self", self), probability("p", p)
    kept = random.bernoulli(1 - p, self.shape, device=self.device)
    return _dropped(self, kept, p), packed(kept, _MASK_BYTES_MULTIPLE)


@operator()
def npu_dropout_do_mask(self: Tensor, mask: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """`_npu_dropout` by the bits of an earlier call, and those."""
    self, p = of_kind("self", self), probability("p", p)
    return _dropped(self, flags_of("mask", mask, self.size).reshape(self.shape), p), tensor(mask)


@operator()
def dropout_with_byte_mask(self: Tensor, p: float, train: bool) -> Tensor:
    """Dropout if `train`, and otherwise a copy."""
    self, p = of_kind("self", self), probability("p", p)
    if not train:
        return self.copy()
    return _dropped(self, random.bernoulli(1 - p, self.shape, device=self.device), p)


@operator(writes="result")
def _npu_dropout_inplace(result: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """`_npu_dropout`, written into `result`."""
    result, p = of_kind("result", target("result", result)), probability("p", p)
    kept = random.bernoulli(1 - p, result.shape, device=result.device)
    with writing(result):
        result.fill(_dropped(result, kept, p))
    return result, packed(kept, _MASK_BYTES_MULTIPLE)


@operator(writes="seed")
def npu_dropoutV2(self: Tensor, seed: Tensor, p: float) -> tuple[Tensor, Tensor, Tensor]:  # noqa: N802
    """Dropout driven by a float32 state of numbers from 1 to 1023, which it advances in place.

    Returns the result, a mask of ones and zeros, and a copy of the new state.
    """
    self, p = of_kind("self", self), probability("p", p)
    if p == 1:
        raise ValueError("p is 1; expected a probability below 1")
    if not of_kind("seed", target("seed", seed), frozenset({dtypes.float32})).size:
        raise ValueError(f"seed has shape {seed.shape}; expected at least one number")
    count, lanes = self.size, seed.size
    with writing(seed):
        state = bind(prims.frozen, seed).reshape(-1)
        walk = bind(prims.congruential_walk, state[:count], steps=-(-count // lanes), **_WALK)
        draws = walk.reshape(walk.size)[:count]
        kept = (draws >= _WALK["modulus"] * p).reshape(self.shape)
        y = _dropped(self, kept, p)
        # The latest number of each lane, starting with the lane that would go next.
        latest = xp.concat([state[count:], draws[-lanes:]])
        new_seed = xp.roll(latest, count - _STATE_ROTATION).reshape(seed.shape)
        seed[...] = new_seed
    return y, cast(kept, self.dtype), new_seed


@operator()
def npu_random_choice_with_mask(
    x: Tensor, count: int = 256, seed: int = 0, seed2: int = 0
) -> tuple[Tensor, Tensor]:
    """The int32 coordinates of up to `count` true elements, and which rows hold one.

    If there are more, they are sampled without repeats, and repeatably if a seed is not 0.
    """
    x, count = of_kind("x", x, dtypes.BOOLEAN), at_least(1, "count", count)
    require_rank("x", x.layout.spec, 1, 5)
    seeds = integer("seed", seed), integer("seed2", seed2)
    # An odd factor near 2⁶⁴ over the golden ratio keeps small pairs of seeds apart.
    key = (seeds[0] + seeds[1] * 0x9E3779B97F4A7C15) % 2**64 if any(seeds) else None
    flags, found = x.reshape(x.size), xp.count_nonzero(x)
    shuffled = random.random(x.size, device=x.device, seed=key)
    ranks = xp.where(found > count, shuffled, xp.arange(x.size, device=x.device))
    _, places = xp.top_k(xp.where(flags, ranks, x.size), min(count, x.size), largest=False)
    mask = xp.arange(count, device=x.device) < found
    places = xp.where(mask, xp.pad(places, (0, count - places.size)), 0)
    extents = [max(extent, 1) for extent in x.shape]
    columns = [places // math.prod(extents[axis + 1 :]) % n for axis, n in enumerate(extents)]
    return cast(xp.stack(columns, 1), dtypes.int32), mask


class _OneKey(keys.KeySource):
    def __init__(self, key: Tensor) -> None:
        self._key = key

    def next_key(self, context: Context) -> Tensor:
        return self._key


def key_of(seed: int, offset: int, like: Tensor) -> Tensor:
    """The generator's key after `offset` draws from `seed`."""
    numbers = integer("seed", seed) % 2**64, at_least(0, "offset", offset)
    return constant(np.array(numbers, np.uint64), like.device)


def kept_by(key: Tensor, count: int, p: float) -> Tensor:
    """Which of `count` elements a dropout keeps. The same key always keeps the same ones."""
    return random.bernoulli(1 - p, count, device=key.device, seed=_OneKey(key))


@operator(nullable="parallel")
def _npu_dropout_gen_mask(
    self: Tensor,
    size: Sequence[int],
    p: float,
    seed: int,
    offset: int,
    *,
    parallel: bool = True,
    sync: bool | None = None,
) -> Tensor:
    """A set bit for each element that the attention operators keep, for that seed and offset.

    `self` gives only the device. `parallel` and `sync` choose Ascend's stream, and change no value.
    """
    key, count = key_of(seed, offset, tensor(self)), math.prod(integers("size", size))
    return packed(kept_by(key, count, probability("p", p)), _MASK_BYTES_MULTIPLE)


@operator()
def npu_dropout_with_add_softmax(
    self: Tensor, x1: Tensor, alpha: float, prob: float, dim: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The bits of `_npu_dropout`, softmax(x1 + alpha · self), and the dropout of that."""
    x = of_kind("self", self)
    scores = wide(x) * real("alpha", alpha) + wide(of_kind("x1", x1, beside=x))
    weights = cast(nn.softmax(scores, wrap_axis(dim, scores.shape, name="dim")), x.dtype)
    dropped, bits = _npu_dropout(weights, probability("prob", prob))
    return bits, weights, dropped
