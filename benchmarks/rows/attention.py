"""Attention for prefill and for decoding, against PyTorch's fused kernel."""

from functools import partial

import numpy as np
import torch.nn.functional as F

from benchmarks.harness import OPWIRE, Contenders, Finished, Row, Rows, normal
from benchmarks.peers.local import PYTORCH, eager
from benchmarks.rows.kernels import Shape, size
from opwire import nn

# The query's shape, the key's, whether it is causal, and the dtype.
PROBLEMS = [
    ((8, 12, 128, 64), (8, 12, 128, 64), False, "float32"),
    ((1, 12, 1024, 64), (1, 12, 1024, 64), False, "float32"),
    ((1, 16, 2048, 128), (1, 4, 2048, 128), True, "float32"),
    ((1, 12, 1024, 64), (1, 12, 1024, 64), True, "float16"),
    ((1, 32, 1, 128), (1, 8, 4096, 128), False, "float32"),
    ((8, 12, 1, 64), (8, 12, 1024, 64), False, "float16"),
]


def attention(query: Shape, key: Shape, causal: bool, dtype: str) -> Contenders:
    shapes = enumerate((query, key, key))
    arrays = [normal(*shape, seed=seed).astype(np.dtype(dtype)) for seed, shape in shapes]
    options = {"is_causal": causal, "enable_gqa": query[1] != key[1]}
    return {
        OPWIRE: Finished(partial(nn.scaled_dot_product_attention, **options), *arrays),
        PYTORCH: eager(partial(F.scaled_dot_product_attention, **options), *arrays),
    }


def rows() -> Rows:
    for query, key, causal, dtype in PROBLEMS:
        problem = f"{size(query)} on {size(key[1:3])} keys{', causal' * causal}, {dtype}"
        tolerance = 2e-3 if dtype == "float16" else 1e-4
        yield Row("attention", problem, partial(attention, query, key, causal, dtype), tolerance)
