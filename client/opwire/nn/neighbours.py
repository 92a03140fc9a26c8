"""The sliding window of local response normalization."""

import math

from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.tensor import Tensor


def neighbour_means(x: Tensor, reach: int, across_channels: bool) -> tuple[Tensor, int]:
    """The mean of what lies within `reach` of each element of (N, C, ...), and its divisor.

    The window runs along the channels, or else along every later axis. Beyond the ends are zeros.
    """
    if across_channels:
        planes, reaches = x.reshape(len(x), 1, x.shape[1], math.prod(x.shape[2:])), [reach, 0]
    else:
        planes, reaches = x, [reach] * (x.ndim - 2)
    padding = tuple((n, n) for n in map(min, reaches, planes.shape[2:]))
    window, ones = tuple(2 * n + 1 for n, _ in padding), (1,) * len(padding)
    attrs = {"stride": ones, "dilation": ones, "padding": padding, "counted": padding}
    return bind(prims.avg_pool, planes, window=window, **attrs).reshape(x.shape), math.prod(window)
