"""Roughly how many multiply-adds a call costs.

A server refuses an endless call by it, and a client bounds its backlog.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from opwire.prims.core import Attrs, Primitive
from opwire.prims.layout import Layout, Shape

# Moving an element takes as long as this many multiply-adds.
_PER_ELEMENT = 32
# As does one turn of a loop in Python.
_PER_TURN = 2**18
# A factorisation that iterates takes this many times as long as one that does not.
_ITERATING = 32
# What LAPACK takes for a matrix, however small.
_PER_MATRIX = 256


def _matmul(x1: Layout, *_: Layout, out: Layout) -> int:
    # Only floating-point products go to BLAS.
    return out.size * x1.shape[-1] * (_PER_ELEMENT if out.dtype.kind in "biu" else 1)


def _factorisation(x: Layout, *_: Layout, **__: Any) -> int:
    matrices = math.prod(x.shape[:-2]) if x.size else 0
    return x.size * (min(x.shape[-2:]) + _PER_ELEMENT) + _PER_MATRIX * matrices


def _iteration(x: Layout, *_: Layout, **__: Any) -> int:
    return _ITERATING * _factorisation(x)


def _with_full_factors(x: Layout, *, out: Layout | tuple[Layout, ...], **_: Any) -> int:
    factors = sum(factor.size for factor in out) if isinstance(out, tuple) else 0
    return _iteration(x) + factors * min(x.shape[-2:])


def _n_log_n(*inputs: Layout, out: Layout, **_: Any) -> int:
    size = max(x.size for x in (*inputs, out))
    return _PER_ELEMENT * size * size.bit_length()


def _windows(positions: Layout, window: Shape) -> int:
    return math.prod(window) * (_PER_ELEMENT * positions.size + _PER_TURN // 64)


def _adaptive_windows(x: Layout, out: Layout) -> int:
    return _PER_ELEMENT * math.prod(map(max, x.shape, out.shape))


def _filters(positions: Layout, weight: Layout) -> int:
    return positions.size * math.prod(weight.shape[1:])


def _regions(images: Layout, pooled: Layout, samples: int) -> int:
    """A region may cover its whole image."""
    return _PER_ELEMENT * (pooled.size * samples**2 + pooled.shape[0] * math.prod(images.shape[1:]))


def _recurrence(sequence: Layout, weight: Layout) -> int:
    steps, batch, _ = sequence.shape
    return steps * (batch * weight.size + _PER_TURN // 64)


def _attention(query: Layout, key: Layout, value: Layout, *_: Layout, **__: Any) -> int:
    scores = math.prod(query.shape[:3]) * key.shape[2]
    return scores * (query.shape[3] + value.shape[3] + _PER_ELEMENT)


def _nms(boxes: Layout, scores: Layout, *_: Layout, limit: int, **__: Any) -> int:
    return _PER_ELEMENT * boxes.size * min(limit, scores.shape[-1])


# By name, for the primitives whose cost outgrows their operands. Called as a planner is.
WORK: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("matmul", "biased_matmul", "int8_matmul"), _matmul),
    "csr_matmul": lambda values, *_, out: values.size * out.shape[1],
    "solve": lambda x1, x2, *, out: _factorisation(x1) + out.size * x1.shape[-1],
    "solve_triangular": lambda x1, x2, *, out, **_: out.size * x1.shape[-1],
    **dict.fromkeys(("inv", "cholesky", "det", "slogdet"), _factorisation),
    **dict.fromkeys(("pinv", "adjugate", "eigh", "eig"), _iteration),
    **dict.fromkeys(("qr", "svd"), _with_full_factors),
    **dict.fromkeys(("fft", "rfft", "irfft", "draw_indices"), _n_log_n),
    **dict.fromkeys(("sort", "argsort", "searchsorted"), _n_log_n),
    "conv": lambda x, weight, *_, out, **__: _filters(out, weight),
    "conv_transpose": lambda y, weight, *_, **__: _filters(y, weight),
    "conv_weight_gradient": lambda x, y, *, out, **_: _filters(y, out),
    "deform_conv": lambda x, offsets, weight, *_, out, **__: _filters(out[0], weight),
    **dict.fromkeys(
        ("max_pool", "avg_pool", "max_pool_gather"),
        lambda *_, out, window, **__: _windows(out, window),
    ),
    "adaptive_argmax": lambda x, *, out, **_: _adaptive_windows(x, out),
    "ctc_paths": lambda emitted, *_, **__: _PER_TURN // 64 * emitted.shape[0],
    "avg_pool_transpose": lambda y, *, window, **_: _windows(y, window),
    "max_pool_scatter": lambda x, y, *, window, **_: _windows(y, window),
    "col2im": lambda columns, *, window, **_: _PER_TURN * math.prod(window),
    "roi_pool": lambda x, regions, *, out, samples, **_: _regions(x, out, samples),
    "roi_spread": lambda pooled, regions, *, out, samples, **_: _regions(out, pooled, samples),
    # Clipping one rotated box with another takes a few hundred steps.
    "box_overlap": lambda first, second, *, out, **_: 1024 * out.size * (first.shape[-1] == 5),
    "nms": _nms,
    "attention": _attention,
    "attention_backward": lambda *inputs, **_: 3 * _attention(*inputs[4:]),
    "congruential_walk": lambda state, *, steps, **_: _PER_TURN // 64 * steps,
    **dict.fromkeys(
        ("recur", "recur_tangent"),
        lambda steps, initial, weight, *_, **__: _recurrence(steps, weight),
    ),
    "recur_cotangent": lambda _, weight, history, gates, *__, **___: _recurrence(gates, weight),
}


def work_of(
    primitive: Primitive, inputs: Sequence[Layout], outputs: tuple[Layout, ...], attrs: Attrs
) -> int:
    moved = _PER_ELEMENT * sum(layout.size for layout in (*inputs, *outputs))
    if primitive.name not in WORK:
        return moved
    return moved + WORK[primitive.name](
        *inputs, out=outputs[0] if len(outputs) == 1 else outputs, **attrs
    )
