"""A compiled chain of small operators, against PyTorch in the caller's own process."""

from typing import Any

import torch

import opwire
from benchmarks.harness import OPWIRE, Contenders, Row, Rows, normal

LINKS = 1000


def add_repeatedly(total: Any, step: Any) -> Any:
    for _ in range(LINKS):
        total = total + step
    return total


def chain() -> Contenders:
    arrays = normal(16), normal(16, seed=1)
    ours, theirs = list(map(opwire.asarray, arrays)), list(map(torch.tensor, arrays))
    compiled = opwire.compile(add_repeatedly)
    return {
        OPWIRE: lambda: compiled(*ours).numpy(),
        "PyTorch, local": lambda: add_repeatedly(*theirs).numpy(),
    }


def rows() -> Rows:
    yield Row("wire", f"a replayed chain of {LINKS:,} additions, and a read", chain)
