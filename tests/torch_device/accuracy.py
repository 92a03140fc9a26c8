"""How far a 16-bit result is from that in float64."""

import torch

# One element that cancels or overflows counts this much, so that it cannot hide all the others.
_MOST_UNITS = 16


def error(actual, exact, dtype):
    """The sum of the elements' errors, in units of the last place of `dtype`."""
    wide, limits = torch.promote_types(exact.dtype, torch.float64), torch.finfo(dtype)
    is_right = (actual == exact) | (actual.isnan() & exact.isnan())
    is_right |= actual.isinf() & (actual == exact.to(actual.dtype))
    unit = limits.eps * exact.to(wide).abs().clamp(min=limits.smallest_normal)
    units = (
        ((actual.to(wide) - exact.to(wide)).abs() / unit)
        .nan_to_num(_MOST_UNITS)
        .clamp(max=_MOST_UNITS)
    )
    return units.masked_fill(is_right, 0).sum().item()


def is_as_accurate(ours, theirs):
    """Two sound ways to round differ by chance. A further rounding adds 30% or more."""
    return ours <= 1.05 * theirs + 0.5
