"""The cosine windows of signal processing. PyTorch's own would round at each step."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from opwire.torch.aten.table import kernel


def _cosines(weights: Sequence[float], length: int, periodic: bool, options: dict[str, Any]) -> Any:
    dtype, device = options.get("dtype") or torch.get_default_dtype(), options["device"]
    if length < 0 or not dtype.is_floating_point:
        raise ValueError(f"window_length is {length} and dtype {dtype}; expected 0 or more floats")
    if length == 1:
        return torch.ones(1, dtype=dtype, device=device)
    step = 2 * math.pi / max(length - (not periodic), 1)
    angles = torch.arange(length, dtype=torch.float64, device=device) * step
    terms = (weight * (angles * k).cos() for k, weight in enumerate(weights[1:], 1))
    return sum(terms, torch.full_like(angles, weights[0])).to(dtype)


@kernel("hann_window hann_window.periodic")
def _hann(length: int, periodic: bool = True, **options: Any) -> Any:
    return _cosines((0.5, -0.5), length, periodic, options)


@kernel("hamming_window hamming_window.periodic")
@kernel("hamming_window.periodic_alpha hamming_window.periodic_alpha_beta")
def _hamming(
    length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **options: Any
) -> Any:
    return _cosines((alpha, -beta), length, periodic, options)


@kernel("blackman_window blackman_window.periodic")
def _blackman(length: int, periodic: bool = True, **options: Any) -> Any:
    return _cosines((0.42, -0.5, 0.08), length, periodic, options)
