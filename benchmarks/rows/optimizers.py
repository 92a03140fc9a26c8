"""One Adam step in place, beside PyTorch's fused one."""

from functools import partial
from typing import Any

import torch

from benchmarks.harness import FLOOR, OPWIRE, Contenders, Finished, Row, Rows, normal
from benchmarks.peers.local import PYTORCH, eager
from benchmarks.rows.kernels import Shape, size
from opwire import torch_npu

SHAPES = [(768,), (64, 64, 3, 3), (768, 3072), (4096, 4096)]
STEP, LR, BETA1, BETA2, EPSILON = 10, 1e-3, 0.9, 0.999, 1e-8


def adam(shape: Shape) -> Contenders:
    arrays = [normal(*shape, seed=seed) for seed in range(3)] + [abs(normal(*shape, seed=3))]
    # torch_npu adds epsilon before the bias correction, and PyTorch after it.
    numbers = BETA1**STEP, BETA2**STEP, LR, BETA1, BETA2, EPSILON * (1 - BETA2**STEP) ** 0.5
    steps = [torch.tensor(float(STEP))]
    options: dict[str, Any] = {"lr": LR, "beta1": BETA1, "beta2": BETA2, "eps": EPSILON}
    options |= {"weight_decay": 0.0, "amsgrad": False, "maximize": False}

    def ours(grad: Any, *out: Any) -> Any:
        return torch_npu.npu_apply_adam(*numbers, grad, False, False, out)

    def theirs(grad: Any, var: Any, m: Any, v: Any) -> Any:
        torch._fused_adam_([var], [grad], [m], [v], [], steps, **options)
        return var, m, v

    def four_reads_and_three_writes(grad: Any, var: Any, m: Any, v: Any) -> Any:
        return var.add_(grad), m.neg_(), v.neg_()

    floor = eager(four_reads_and_three_writes, *arrays)
    return {OPWIRE: Finished(ours, *arrays), PYTORCH: eager(theirs, *arrays), FLOOR: floor}


def rows() -> Rows:
    for shape in SHAPES:
        yield Row("Adam step", size(shape), partial(adam, shape))
