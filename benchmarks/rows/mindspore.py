"""Each group of MindSpore's functions on about a million elements, beside real MindSpore.

There are rows only if MINDSPORE_PYTHON names an interpreter that has it, of release 1.8 or 2.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

import opwire
from benchmarks.harness import OPWIRE, Contenders, Row, Rows, SelfTimed, normal
from benchmarks.peers.mindspore_worker import function_named
from benchmarks.peers.real_mindspore import PYTHON, MindSpore
from opwire.mindspore import Tensor, ops
from opwire.mindspore.tensors import unwrapped

N = 1024
peer = cache(MindSpore)


def ids(count: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(count).integers(0, count, shape, np.int32)


def square(seed: int = 0) -> np.ndarray:
    return normal(N, N, seed=seed)


def distinct() -> np.ndarray:
    """No ties, whose order is unspecified."""
    return np.random.default_rng(0).permutation(N * N).astype(np.float32).reshape(N, N)


def images() -> np.ndarray:
    return normal(4, 16, 128, 128)


# The group, the function, and its arguments.
CALLS: list[tuple[str, str, Callable[[], tuple[Any, ...]]]] = [
    ("layers", "avg_pool2d", lambda: (images(), 2, 2)),
    ("layers", "lrn", lambda: (images(), 2)),
    ("losses", "cross_entropy", lambda: (square(), ids(N, N))),
    ("losses", "smooth_l1_loss", lambda: (square(), square(1))),
    ("activations", "mish", lambda: (square(),)),
    ("activations", "log_softmax", lambda: (square(),)),
    ("sampling", "grid_sample", lambda: (images(), np.tanh(normal(4, 128, 128, 2)))),
    ("elementwise", "add", lambda: (square(), square(1))),
    ("elementwise", "exp", lambda: (square(),)),
    ("elementwise", "sin", lambda: (square(),)),
    ("elementwise", "erf", lambda: (square(),)),
    ("elementwise", "bessel_i0", lambda: (square(),)),
    ("reductions", "mean", lambda: (square(), 1)),
    ("reductions", "logsumexp", lambda: (square(), 1)),
    ("comparisons", "gt", lambda: (square(), square(1))),
    ("comparisons", "maximum", lambda: (square(), square(1))),
    ("linear algebra", "matmul", lambda: (square(), square(1))),
    ("building", "ones_like", lambda: (square(),)),
    ("random", "standard_normal", lambda: ((N, N),)),
    ("arrays", "concat", lambda: ((square(), square(1)), 1)),
    ("arrays", "gather", lambda: (normal(16 * N, 64), ids(16 * N, 16 * N), 0)),
    ("arrays", "top_k", lambda: (distinct(), 8)),
    ("arrays", "tensor_scatter_add", lambda: (square(), ids(N, N * N, 2), normal(N * N))),
    ("arrays", "unsorted_segment_max", lambda: (normal(16 * N, 64), ids(N, 16 * N), N)),
    ("conversion", "cast", lambda: (square(), np.dtype(np.float16))),
    ("sparse", "dense_to_sparse_csr", lambda: (np.maximum(square() - 1, 0),)),
    ("clipping", "clip_by_global_norm", lambda: ((square(), square(1)),)),
    ("parameters", "assign_add", lambda: (square(), square(1))),
    ("parameters", "scatter_add", lambda: (square(), ids(N, N), square(1))),
    ("differential", "grad", lambda: (square(), square(1))),
]


def resident(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(resident, value))
    return Tensor(value) if isinstance(value, np.ndarray) else value


def contenders(name: str, arguments: Callable[[], tuple[Any, ...]]) -> Contenders:
    function, operands = function_named(ops, name), resident(arguments())
    peer().hold(name, arguments(), {})

    def ours() -> Any:
        result = function(*operands)
        opwire.synchronize()
        return unwrapped(result)

    return {OPWIRE: ours, f"MindSpore {peer().version}": SelfTimed(peer().run, peer().seconds)}


def rows() -> Rows:
    for group, name, arguments in CALLS if PYTHON else ():
        # Two generators agree only in shape and scale.
        tolerance = 4 if group == "random" else 1e-4
        yield Row("mindspore", f"{group}: {name}", partial(contenders, name, arguments), tolerance)
