"""torch_npu's fused operators, against the same thing in plain PyTorch.

A row is named for its operators, less their `npu_`. It times the first; any others are forms of it.
"""

from benchmarks.harness import Row, Rows
from benchmarks.rows.npu_operators import (
    attention,
    caches,
    experts,
    layers,
    logits,
    native_sparse,
    products,
    quantizers,
    sparse,
)


def rows() -> Rows:
    for subject in (
        layers,
        logits,
        quantizers,
        products,
        experts,
        caches,
        attention,
        sparse,
        native_sparse,
    ):
        for name, pair in subject.PAIRS.items():
            yield Row("torch_npu", name, pair.contenders, pair.tolerance)
