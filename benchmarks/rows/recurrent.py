"""Recurrent networks through `kdnn.rnn`. A backward row includes the forward pass."""

from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.harness import OPWIRE, Contenders, Finished, Row, Rows, normal
from benchmarks.peers.local import PYTORCH, eager
from opwire import kdnn

# The cell, layers, steps, batch, channels and directions. PyTorch's GRU is `lbr_gru`.
NETWORKS = [
    ("vanilla_rnn", 1, 10, 1, 32, 1),
    ("lstm", 1, 30, 1, 512, 1),
    ("lbr_gru", 1, 50, 32, 512, 2),
    ("lstm", 2, 30, 32, 1024, 1),
    ("vanilla_rnn", 1, 50, 32, 1760, 1),
]
# PyTorch's module, and which of its gates each of KDNN's is.
MODULES: dict[str, tuple[Any, list[int]]] = {
    "vanilla_rnn": (torch.nn.RNN, [0]),
    "lstm": (torch.nn.LSTM, [0, 1, 2, 3]),
    "lbr_gru": (torch.nn.GRU, [1, 0, 2]),
}


def kdnn_parameters(module: Any, cell: str, directions: int) -> list[np.ndarray]:
    order, size = MODULES[cell][1], module.hidden_size
    w, u, outer, inner = (
        torch.stack(kind)
        .detach()
        .numpy()
        .reshape(-1, directions, len(order), size, *rest)[:, :, order]
        for kind, rest in zip(
            zip(*module.all_weights, strict=True), ([size], [size], [], []), strict=True
        )
    )
    bias = outer + inner
    if cell == "lbr_gru":
        bias = np.concatenate([bias[:, :, :2], outer[:, :, 2:], inner[:, :, 2:]], 2)
    return [np.moveaxis(w, -1, 2), np.moveaxis(u, -1, 2), bias]


def network(
    cell: str, layers: int, steps: int, batch: int, size: int, directions: int, *, backward: bool
) -> Contenders:
    torch.manual_seed(0)
    module = MODULES[cell][0](size, size, layers, bidirectional=directions == 2)
    x, diff = normal(steps, batch, size), normal(steps, batch, directions * size, seed=1)
    arrays = [x, *kdnn_parameters(module, cell, directions)]
    direction = "bidirectional_concat" if directions == 2 else "left2right"
    function: Any = kdnn.rnn_backward if backward else kdnn.rnn

    def ours(*tensors: Any) -> Any:
        return function(*tensors, cell_kind=cell, direction=direction)[0]

    if not backward:
        return {OPWIRE: Finished(ours, *arrays), PYTORCH: eager(lambda x: module(x)[0], x)}
    inputs, seed = [torch.tensor(x, requires_grad=True), *module.parameters()], torch.tensor(diff)
    return {
        OPWIRE: Finished(ours, *arrays, None, None, diff),
        PYTORCH: lambda: torch.autograd.grad(module(inputs[0])[0], inputs, seed)[0],
    }


def rows() -> Rows:
    for family, backward in (("rnn", False), ("rnn backward", True)):
        for sizes in NETWORKS:
            cell, layers, steps, batch, size, directions = sizes
            problem = f"{cell} {layers}×{size}, {steps} steps, batch {batch}"
            problem += ", bidirectional" * (directions == 2)
            yield Row(family, problem, partial(network, *sizes, backward=backward))
