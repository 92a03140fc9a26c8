"""How close a row's kernels come to the time that it takes merely to move or to multiply."""

import statistics
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import opwire
from benchmarks.peers.local import onnx_node

_SIDE = 1536
PEAK_FLOPS = 2 * _SIDE**3


def moving(read: int, written: int) -> Callable[[], Any]:
    """PyTorch's plainest loops over as many bytes, into memory that is already mapped."""
    source, target = torch.ones(read // 4), torch.ones(written // 4)
    both = min(len(source), len(target))
    twice = 2 * both <= len(source)
    first, second, out = source[:both], source[both : 2 * both], target[:both]
    rest_read, rest_written = source[both * (1 + twice) :], target[both:]

    def run() -> None:
        if twice:
            torch.add(first, second, out=out)
        else:
            torch.neg(first, out=out)
        rest_read.sum()
        rest_written.fill_(1)

    return run


@cache
def peak_product() -> Callable[[], Any]:
    """`PEAK_FLOPS` of float32 arithmetic, by the peer that comes nearest to the cores' peak."""
    square = np.ones((_SIDE, _SIDE), np.float32)
    return onnx_node("MatMul", square, square)


def flops_of(peer: Callable[[], Any]) -> int:
    """Those of its products and convolutions."""
    with FlopCounterMode(display=False) as counter:
        peer()
    return counter.get_total_flops()


def kernel_seconds(run: Callable[[], Any], runs: int = 15) -> float:
    """By the server's profile, and so without the round trip."""
    with opwire.profile() as profile:
        for _ in range(runs):
            run()
    seconds = [step.seconds for _, step in profile.steps]
    each = len(seconds) // runs
    return statistics.median(sum(seconds[at * each : (at + 1) * each]) for at in range(runs))
