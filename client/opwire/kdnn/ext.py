"""KDNN_EXT, whose functions take and return NumPy arrays."""

import time
from importlib import import_module

import numpy as np

from opwire import prims
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.tensor import TensorLike
from opwire.kdnn.operands import FLOAT32, operand
from opwire.wire.pieces import Array

__all__ = ["get_version", "random_choice", "softmax"]


@api("kdnn.ext")
def softmax(arr: TensorLike) -> Array:
    """Softmax along the last axis of a float32 vector or matrix."""
    x = operand("arr", arr, FLOAT32, range(1, 3))
    return bind(prims.softmax, x, axis=x.ndim - 1, log=False).numpy()


def _uniform(seed: int) -> float:
    """One step of SplitMix64, as a fraction below 1."""
    z = (seed + 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return ((z ^ z >> 31) >> 11) / 2**53


def _draw(arr: object, seed: object) -> int:
    if not hasattr(arr, "__array__") or not isinstance(seed, int | np.integer):
        return -1
    weights = np.asarray(arr)
    is_line = weights.ndim == 1 or (weights.ndim == 2 and 1 in weights.shape)
    if weights.dtype.type is not np.float32 or not is_line or not weights.size:
        return -1
    if not weights.min() >= 0:  # NaN fails this too
        return -1
    running = np.cumsum(weights, dtype=np.float64)
    if not 0 < running[-1] < np.inf:
        return -1
    fraction = _uniform(time.time_ns() if seed == -1 else int(seed))
    return int(running.searchsorted(fraction * running[-1], "right"))


@api("kdnn.ext")
def random_choice(arr: TensorLike, seed: int) -> Array:
    """[An index] drawn in proportion to `arr`, or [-1] for bad input. Seed -1 reads the clock.

    It runs where it is called, since sending the weights would take longer than the draw.
    """
    return np.array([_draw(arr, seed)], np.int32)


@api("kdnn.ext")
def get_version() -> dict[str, bytes]:
    """What this library is, under KDNN_EXT's keys."""
    version = import_module("opwire").__version__.encode()
    return {
        "productName": b"opwire",
        "productVersion": version,
        "componentName": b"opwire.kdnn",
        "componentVersion": version,
        "componentAppendInfo": b"opwire's own kernels, on the current context's device",
        "softwareName": b"opwire.kdnn.ext",
        "softwareVersion": version,
    }
