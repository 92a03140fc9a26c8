"""The tables of csrc/kernels/lanes/fourier.h."""

import math
from typing import Any, NamedTuple

import numpy as np

from opwire.prims.dtypes import DType
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.native import Constants

FOURIER = Constants("fourier")


class Levels(NamedTuple):
    levels: Array
    twiddles: Array
    # The row in which each frequency comes out.
    places: Array


def radices(size: int) -> list[int] | None:
    """None if `size` has too large a prime factor."""
    found = []
    for radix in (8, 4, 2, *range(3, FOURIER.LARGEST_RADIX + 1, 2)):
        while size % radix == 0:
            found.append(radix)
            size //= radix
    return (found or [1]) if size == 1 else None


def quick_size(least: int) -> int:
    """The first size from `least` on that has only the quickest radices."""
    odd = (threes * fives for threes in (1, 3, 9, 27) for fives in (1, 5, 25))
    return min(factor << (-(-least // factor) - 1).bit_length() for factor in odd)


def roots(powers: Any, period: int) -> Array:
    """exp(-2πi · powers / period), and exactly so where that is real or imaginary."""
    quarters, rest = np.divmod(4 * (np.asarray(powers) % period), period)
    turns: Array = np.array([1, -1j, -1, 1j])[quarters]
    return turns * np.exp(-0.5j * np.pi / period * rest)  # type: ignore[no-any-return]


def as_reals(numbers: Array, dtype: DType) -> Array:
    return np.ascontiguousarray(numbers, np.complex128).reshape(-1).view(np.float64).astype(dtype)


def levels_of(size: int, dtype: DType) -> Levels:
    factors = radices(size)
    assert factors is not None
    levels, twiddles, at = [], [], 0
    for number, radix in enumerate(factors):
        part = math.prod(factors[number + 1 :])
        levels.append((radix, part, at))
        powers = np.outer(np.arange(part), np.arange(1, radix))
        twiddles += [roots(np.arange(radix), radix), roots(powers.ravel(), radix * part)]
        at += 2 * (radix + powers.size)
    places = np.arange(size, dtype=np.int32).reshape(factors).T.ravel()
    return Levels(np.array(levels, np.int64), as_reals(np.concatenate(twiddles), dtype), places)
