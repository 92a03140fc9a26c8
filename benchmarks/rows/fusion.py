"""Chains of operators as a user writes them, which the engine fuses unasked."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import opwire
from benchmarks.harness import EXACT, OPWIRE, Contenders, Finished, Row, Rows, normal
from benchmarks.peers.local import PYTORCH, eager

SIZE = 2**24


def chain_of_eight(xp: Any, x: Any, y: Any) -> Any:
    return xp.abs(xp.tanh((x * 1.5 + y) * x - 0.25) * y + x)


def gelu_written_out(xp: Any, x: Any, _: Any) -> Any:
    return 0.5 * x * (1.0 + xp.tanh(0.7978845608 * (x + 0.044715 * x**3.0)))


def squared_distance(xp: Any, x: Any, y: Any) -> Any:
    return xp.sum(xp.square(x - y))


def contenders(function: Callable[..., Any], size: int, *, compiled: bool = False) -> Contenders:
    arrays = normal(size), normal(size, seed=1)

    def theirs(x: Any, y: Any) -> Any:
        return function(torch, x, y)

    if compiled:
        torch.compiler.reset()
    peer = eager(torch.compile(theirs) if compiled else theirs, *arrays)
    return {
        OPWIRE: Finished(partial(function, opwire), *arrays),
        "torch.compile" if compiled else PYTORCH: peer,
        EXACT: eager(theirs, *(x.astype("float64") for x in arrays)),
    }


def rows() -> Rows:
    chain = partial(contenders, chain_of_eight, SIZE)
    yield Row("fusion", "a chain of 8 on 16M floats", chain)
    yield Row("fusion", "a chain of 8 on 16M floats, peer compiled", partial(chain, compiled=True))
    yield Row(
        "fusion",
        "the sum of squared differences of 16M floats",
        partial(contenders, squared_distance, SIZE),
    )
    yield Row(
        "fusion",
        "GELU written out in 8 operators, 1024×3072",
        partial(contenders, gelu_written_out, 1024 * 3072),
    )
