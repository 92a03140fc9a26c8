"""Rotary position embeddings."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import at_least, integers, require_choice
from opwire.array_api.conversion import constant
from opwire.array_api.dispatch import bind, copy_into, writing
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_broadcasts_to, require_rank
from opwire.torch_npu.operands import of_kind, shaped, target, wide_as
from opwire.torch_npu.signatures import operator
from opwire.transforms.rules.families import unbroadcast

__all__ = [
    "npu_apply_rotary_pos_emb",
    "npu_interleave_rope",
    "npu_mrope",
    "npu_rotary_mul",
    "npu_rotary_mul_backward",
]

_POSITIONS = ("BSND", "BSH", "SBND", "BNSD", "TND")


def _factors(x: Tensor, **named: Tensor) -> list[Tensor]:
    factors = [
        cast(of_kind(name, value, beside=x), dtypes.accumulator(x.dtype))
        for name, value in named.items()
    ]
    for name, factor in zip(named, factors, strict=True):
        if factor.shape[-1:] != x.shape[-1:]:
            raise ValueError(
                f"{name} has shape {factor.shape}; expected a last axis of {x.shape[-1]}"
            )
        require_broadcasts_to(name, factor.layout.spec, x.shape)
    return factors


def _in_pairs(name: str, x: Tensor, mode: str) -> Tensor:
    """A view of `x` whose last axis but one runs over the two members of each pair."""
    runs = 2 if mode == "quarter" else 1
    if not x.ndim or x.shape[-1] % (2 * runs):
        raise ValueError(f"{name} has shape {x.shape}; expected a last axis of even length")
    count = x.shape[-1] // (2 * runs)
    return x.reshape(*x.shape[:-1], *((count, 2, 1) if mode == "interleave" else (runs, 2, count)))


def rotated(name: str, x: Tensor, mode: str, **cosines_and_sines: Tensor) -> Tensor:
    """`x` with each pair of features turned, unrounded."""
    _in_pairs(name, x, mode)
    operands = [wide(x), *_factors(x, **cosines_and_sines)]
    if mode == "quarter":
        operands = [y.reshape(*y.shape[:-1], 2, y.shape[-1] // 2) for y in operands]
    turned = bind(prims.rotary_embedding, *operands, interleaved=mode == "interleave")
    return turned.reshape(x.shape)


def interleave_rotated(name: str, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`rotated`, for pairs that are side by side in `x` and half an axis apart in the result."""
    apart = _in_pairs(name, x, "interleave")[..., 0].mT.reshape(x.shape)
    return rotated(name, apart, "half", cos=cos, sin=sin)


@operator()
def npu_rotary_mul(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """Rotate pairs of features, with cosines `r1` and sines `r2`.

    A pair is half the last axis apart, or side by side if `rotary_mode` is "interleave". Given the
    matrix `rotate`, the result is self · r1 + (self @ rotate) · r2.
    """
    require_choice("rotary_mode", rotary_mode, ("half", "interleave"))
    x = of_kind("self", self)
    if rotate is None:
        return cast(rotated("self", x, rotary_mode, r1=r1, r2=r2), x.dtype)
    cosines, sines = _factors(x, r1=r1, r2=r2)
    turned = wide(x) @ wide_as(x, "rotate", rotate, x.shape[-1], x.shape[-1])
    return cast(wide(x) * cosines + turned * sines, x.dtype)


@operator()
def npu_rotary_mul_backward(
    grad: Tensor, self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half"
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `npu_rotary_mul` in its three tensors."""
    require_choice("rotary_mode", rotary_mode, ("half", "interleave"))
    x, r1, r2 = of_kind("self", self), of_kind("r1", r1), of_kind("r2", r2)
    (cos, sin), grad = _factors(x, r1=r1, r2=r2), wide_as(x, "grad", grad, *x.shape)
    values, grads, sines = (_in_pairs("self", y, rotary_mode) for y in (wide(x), grad, sin))
    # The transpose is a rotation too, in which each member of a pair has minus the other's sine.
    of_x = rotated("self", grad, rotary_mode, r1=cos, r2=-xp.flip(sines, -2).reshape(sin.shape))
    of_cos = unbroadcast(grad * wide(x), cos.shape)
    signs = constant(np.array([[-1], [1]], sin.dtype), None)
    of_sin = unbroadcast(grads * xp.flip(values, -2), sines.shape) * signs
    return cast(of_x, x.dtype), cast(of_cos, r1.dtype), cast(of_sin, r2.dtype).reshape(r2.shape)


@operator()
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`npu_rotary_mul` of `x` with its even features moved before its odd ones."""
    x = of_kind("x", x)
    return cast(interleave_rotated("x", x, cos, sin), x.dtype)


@operator(writes="query key")
def npu_apply_rotary_pos_emb(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    layout: str = "BSND",
    rotary_mode: str = "half",
) -> tuple[Tensor, Tensor]:
    """`npu_rotary_mul` of `query` and of `key`, in place. Mode "quarter" turns each half apart.

    `cos` and `sin` broadcast to both, so their shapes say all that `layout` does.
    """
    require_choice("layout", layout, _POSITIONS)
    require_choice("rotary_mode", rotary_mode, ("half", "interleave", "quarter"))
    named = {name: of_kind(name, target(name, x)) for name, x in (("query", query), ("key", key))}
    with writing(query):
        turned = [
            cast(rotated(name, x, rotary_mode, cos=cos, sin=sin), x.dtype)
            for name, x in named.items()
        ]
        copy_into([query, key], turned)
    return query, key


def _by_table(name: str, x: Tensor, table: Tensor, head_size: int, mode: str) -> Tensor:
    """Turn the first features of each head. A token's row of `table` has cosines, then sines."""
    x, (tokens, width) = of_kind(name, x), table.shape
    features = math.prod(x.shape[1:])
    if x.shape[:1] != (tokens,) or features % head_size:
        raise ValueError(
            f"{name} has shape {x.shape}; expected {tokens} rows, with heads of {head_size}"
        )
    heads = x.reshape(tokens, features // head_size, head_size)
    halves = table.reshape(tokens, 2, 1, width // 2)
    cos, sin = xp.unstack(
        xp.repeat(halves, 2, -1) if mode == "interleave" else xp.tile(halves, (2,)), 1
    )
    turned = cast(rotated(name, heads[..., :width], mode, cos=cos, sin=sin), x.dtype)
    return (turned if width == head_size else xp.concat([turned, heads[..., width:]], -1)).reshape(
        x.shape
    )


def _sections(mrope_section: Sequence[int] | None, axes: int, width: int, interleaved: bool) -> Any:
    """For each frequency, the axis of the positions that it goes by."""
    sizes = integers("mrope_section", mrope_section or ())
    if len(sizes) != axes or sum(sizes) != width or min(sizes) < 0:
        raise ValueError(
            f"mrope_section is {mrope_section}; expected {axes} sizes that sum to {width}"
        )
    if not interleaved:
        return np.repeat(np.arange(axes), sizes)
    turns, owners = np.divmod(np.arange(width), axes)
    return np.where(turns < np.take(sizes, owners), owners, 0)


@operator(nullable="rotary_mode cache_mode")
def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    mrope_section: Sequence[int] | None = None,
    rotary_mode: str = "half",
    cache_mode: str = "default",
) -> tuple[Tensor, Tensor]:
    """Rotate each token's heads by the row of `cos_sin_cache` that its position names.

    With (axes, T) `positions`, `mrope_section` says how many frequencies go by each axis: in
    runs, or in turns if `cache_mode` is "interleave".
    """
    require_choice("rotary_mode", rotary_mode, ("half", "interleave"))
    require_choice("cache_mode", cache_mode, ("default", "interleave"))
    cache = shaped("cos_sin_cache", cos_sin_cache, "positions", "R")
    width = cache.shape[1]
    if width % 2 or width > at_least(1, "head_size", head_size):
        raise ValueError(
            f"cos_sin_cache has {width} columns; expected an even count, up to {head_size}"
        )
    places = of_kind("positions", positions, dtypes.INTEGRAL, beside=cache)
    require_rank("positions", places.layout.spec, 1, 2)
    places = bind(prims.checked_ids, places, count=len(cache))
    if places.ndim == 1:
        table = xp.take(cache, places, 0)
    else:
        owners = _sections(mrope_section, len(places), width // 2, cache_mode == "interleave")
        table = xp.take_along_axis(
            cache, xp.take(places, constant(np.tile(owners, 2), None), 0).T, 0
        )
    return _by_table("query", query, table, head_size, rotary_mode), _by_table(
        "key", key, table, head_size, rotary_mode
    )
