"""The part of `mindspore.boost` that accumulates gradients over several steps."""

from typing import Any

from opwire.mindspore.composites import HyperMap
from opwire.mindspore.nn import Cell
from opwire.mindspore.parameters import Parameter
from opwire.mindspore.tensors import Tensor


def gradient_accumulation_op(steps: int, total: Parameter, gradient: Tensor) -> Parameter:
    return total.set_data(total + gradient / steps)


def gradient_clear_op(total: Parameter) -> Parameter:
    return total.set_data(total.fill(0))


class GradientAccumulation(Cell):
    def __init__(self, max_accumulation_step: int, optimizer: Any) -> None:
        super().__init__()
        self._max_accumulation_step, self.optimizer = max_accumulation_step, optimizer
        self.weights, self.hyper_map = optimizer.parameters, HyperMap()
        self._grad_accumulation = self.weights.clone("grad_accumulation", "zeros")
        self._accumulation_step = Parameter(0, "accumulation_step")

    def construct(self, loss: Tensor, grads: Any) -> Tensor:
        for total, gradient in zip(self._grad_accumulation, grads, strict=True):
            gradient_accumulation_op(self._max_accumulation_step, total, gradient)
        count = self._accumulation_step
        if not count.set_data((count + 1) % self._max_accumulation_step):
            self.optimizer(self._grad_accumulation)
            self.hyper_map(gradient_clear_op, self._grad_accumulation)
        return loss
