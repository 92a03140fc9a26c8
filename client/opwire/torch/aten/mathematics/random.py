"""Random operators. They draw on the server, from the source that `torch.manual_seed` seeds."""

import math
from functools import reduce
from typing import Any

import torch

import opwire.array_api as xp
from opwire import prims, random
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, scalar
from opwire.array_api.recording import thread
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.prims.dtypes import DType
from opwire.random.draws import Draw
from opwire.random.keys import KeySource, Seed, State, next_key
from opwire.torch.aten.operands import held, widened
from opwire.torch.aten.table import Function, call_lowering, kernel, lowering
from opwire.torch.tensors import dtype_of, write


class _GeneratorKeys(KeySource):
    """Each replay of a program takes its next seed from the generator."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def _advance(self, draws: int) -> State:
        return State(_next_seed(self._generator), 0)


def _seed(generator: torch.Generator | None) -> Seed:
    """A generator is PyTorch's own, on the CPU, and gives each draw a seed."""
    if generator is None:
        return None
    return _next_seed(generator) if thread.recorder is None else _GeneratorKeys(generator)


def _next_seed(generator: torch.Generator) -> int:
    return int(torch.randint(2**63 - 1, (), generator=generator, device="cpu"))


def _fills(names: str) -> Function:
    """Define an in-place operator by a function of its parameters, a size, a dtype and a seed."""

    def define(sample: Function) -> Function:
        @kernel(names)
        def fill(x: torch.Tensor, *args: Any, generator: Any = None) -> torch.Tensor:
            dtype = dtype_of(x.dtype)
            options = {"size": tuple(x.shape), "dtype": dtype, "seed": _seed(generator)}
            write(x, cast(call_lowering(sample, args, options), dtype))
            return x

        return sample

    return define


@_fills("uniform_")
def _uniform(low: float = 0, high: float = 1, **options: Any) -> Tensor:
    if low > high:
        raise ValueError(f"from is {low}; expected at most to, {high}")
    return random.uniform(low, high, **options)


@_fills("normal_")
def _normal(mean: float = 0, std: float = 1, *, dtype: Any, **options: Any) -> Tensor:
    if dtype not in dtypes.COMPLEX:
        return random.normal(mean, std, dtype=dtype, **options)
    options["size"] = (2, *options["size"])
    parts = random.normal(mean, std / math.sqrt(2), dtype=dtypes.real_part(dtype), **options)
    return bind(prims.make_complex, *parts)


@_fills("bernoulli_.float bernoulli_.Tensor")
def _bernoulli(p: Any = 0.5, **options: Any) -> Tensor:
    return random.bernoulli(p, **options)


@_fills("exponential_")
def _exponential(rate: float = 1, **options: Any) -> Tensor:
    if not rate > 0:
        raise ValueError(f"lambd is {rate}; expected a positive number")
    return random.exponential(1 / rate, **options)


def _digits(dtype: DType) -> int:
    return round(1 - math.log2(xp.finfo(dtype).eps))


def _unrounded_ends(low: int, high: int, dtype: DType) -> tuple[int, int]:
    """The widest part of the range whose ends `dtype` holds, so that no draw rounds out of it."""

    def floor(n: int) -> int:
        lost = max(held(n, dtype).bit_length() - _digits(dtype), 0)
        return n >> lost << lost

    first, last = -floor(-low), floor(high - 1)
    if first > last:
        raise ValueError(f"from is {low} and to is {high}; {dtype} has no number between them")
    return first, last + 1


@_fills("random_.from")
def _integers(low: int = 0, high: int | None = None, *, dtype: Any, **options: Any) -> Tensor:
    if high is None and dtype in dtypes.FLOATING:  # as far as every integer is exact
        high = 2 ** _digits(dtype) + 1
    elif high is None:
        high = 2 if dtype is dtypes.bool_ else xp.iinfo(dtype).max + 1
    if dtype in dtypes.FLOATING and low < high:
        low, high = _unrounded_ends(low, high, dtype)
    elif dtype is dtypes.bool_ and not (low >= 0 and high <= 2):
        raise ValueError(f"from is {low} and to is {high}; expected 0 to 2 for booleans")
    drawn = dtype if dtype in dtypes.INTEGRAL else dtypes.int64
    return random.integers(low, high, dtype=drawn, **options)


@_fills("random_ random_.to")
def _naturals(high: int | None = None, **options: Any) -> Tensor:
    return _integers(0, high, **options)  # type: ignore[no-any-return]


@kernel("randperm.generator_out")
def _randperm(n: int, *, generator: Any, out: torch.Tensor) -> torch.Tensor:
    dtype = dtype_of(out.dtype)
    if dtype in dtypes.FLOATING and n - 1 > 2 ** _digits(dtype):
        raise ValueError(f"n is {n}; {dtype} holds the integers only up to {2 ** _digits(dtype)}")
    held(max(n - 1, 0), dtype)
    write(out.resize_(n), cast(random.permutation(n, seed=_seed(generator)), dtype))
    return out


@kernel("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor")
def _normal_about(mean: Any, std: Any = 1.0, *, generator: Any = None) -> Any:
    given = [x for x in (mean, std) if isinstance(x, torch.Tensor)]
    if not isinstance(std, torch.Tensor) and std < 0:
        raise ValueError(f"std is {std}; expected 0 or more")
    shape = xp.broadcast_shapes(*(tuple(x.shape) for x in given))
    dtype = reduce(torch.promote_types, (x.dtype for x in given))
    noise = given[0].new_empty(shape, dtype=torch.promote_types(dtype, torch.float32))
    return (noise.normal_(generator=generator) * std + mean).to(dtype)


@lowering("multinomial")
def _multinomial(
    weights: Tensor, count: int, replace: bool = False, *, generator: Any = None
) -> Any:
    require_rank("input", weights.layout.spec, 1, 2)
    key = next_key(_seed(generator), weights.device)
    return bind(prims.draw_indices, key, weights, count=count, replace=replace)


@lowering("poisson")
def _poisson(rate: Tensor, generator: Any = None) -> Tensor:
    return random.poisson(rate, dtype=rate.dtype, seed=_seed(generator))


@lowering("binomial")
def _binomial(count: Tensor, p: Tensor, generator: Any = None) -> Tensor:
    trials, chance = xp.broadcast_arrays(count, cast(p, dtypes.float64))
    chances = xp.stack([chance, 1 - chance], axis=-1)
    draw = Draw(None, None, _seed(generator), n=trials[..., None], pvals=chances)
    return cast(draw.sample("multinomial", dtypes.int64)[..., 0], count.dtype)


@lowering("_standard_gamma")
def _gamma(shape: Tensor, generator: Any = None) -> Tensor:
    draws = random.gamma(shape, dtype=shape.dtype, seed=_seed(generator))
    return xp.maximum(draws, xp.finfo(shape.dtype).smallest_normal)


@lowering("_sample_dirichlet")
def _dirichlet(concentration: Tensor, generator: Any = None) -> Tensor:
    draws = _gamma(cast(concentration, dtypes.float64), generator)
    shares = cast(draws / xp.sum(draws, -1, keepdims=True), concentration.dtype)
    limits = xp.finfo(shares.dtype)
    return xp.clip(shares, limits.smallest_normal, 1 - limits.eps / 2)


@lowering("native_dropout_backward")
def _kept(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    # In 16 bits the scale itself would round, and shift every mean by up to 0.4%.
    wide = widened(x)
    return cast(wide * xp.where(cast(mask, dtypes.bool_), scalar(scale, wide.dtype), 0), x.dtype)


@lowering("native_dropout")
def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x, xp.ones_like(x, dtype=dtypes.bool_)
    mask = random.bernoulli(1 - p, x.shape, dtype=dtypes.bool_, device=x.device)
    return _kept(x, mask, 1 / (1 - p) if p < 1 else 0), mask
