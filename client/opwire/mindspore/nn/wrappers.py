"""Cells that join a network to its loss, its gradient and its optimiser."""

from typing import Any, ClassVar

import opwire.array_api as xp
from opwire.mindspore import ops
from opwire.mindspore.composites import GradOperation, HyperMap
from opwire.mindspore.differential import Pullback
from opwire.mindspore.dtype import float32, int32
from opwire.mindspore.nn.basic import Identity
from opwire.mindspore.nn.cell import Cell
from opwire.mindspore.nn.hooks import cast_floats
from opwire.mindspore.nn.optimizers import Stepping
from opwire.mindspore.parameters import Parameter, ParameterTuple
from opwire.mindspore.tensors import Tensor, lifted, unwrapped
from opwire.optim.steps import store
from opwire.transforms.trees import flatten

__all__ = [
    "DistributedGradReducer", "DynamicLossScaleUpdateCell", "FixedLossScaleUpdateCell",
    "ForwardValueAndGrad", "ParameterUpdate", "TrainOneStepCell", "TrainOneStepWithLossScaleCell",
    "WithEvalCell", "WithGradCell", "WithLossCell",
]  # fmt: skip


@lifted
def all_finite(inputs: Any, status: Any = None) -> xp.Tensor:
    """Whether no tensor among `inputs` has an infinity or a NaN."""
    return xp.all(xp.stack([xp.all(xp.isfinite(x)) for x in flatten(inputs)[0]]))


class WithLossCell(Cell):
    def __init__(self, backbone: Cell, loss_fn: Any) -> None:
        super().__init__(auto_prefix=False)
        self._backbone, self._loss_fn = backbone, loss_fn

    def construct(self, data: Any, label: Any) -> Any:
        return self._loss_fn(self._backbone(data), label)

    @property
    def backbone_network(self) -> Cell:
        return self._backbone


class WithEvalCell(Cell):
    def __init__(self, network: Cell, loss_fn: Any, add_cast_fp32: bool = False) -> None:
        super().__init__(auto_prefix=False)
        self._network, self._loss_fn, self.add_cast_fp32 = network, loss_fn, add_cast_fp32

    def construct(self, data: Any, label: Any) -> Any:
        outputs = self._network(data)
        if self.add_cast_fp32:
            outputs, label = cast_floats((outputs, label), float32)
        return self._loss_fn(outputs, label), outputs, label


class WithGradCell(Cell):
    def __init__(self, network: Cell, loss_fn: Any = None, sens: Any = None) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.sens = network, sens
        self.weights = ParameterTuple(network.trainable_params())
        whole = network if loss_fn is None else WithLossCell(network, loss_fn)
        self.network_with_loss = whole.set_train()

    def construct(self, *inputs: Any) -> Any:
        pullback = Pullback(self.network_with_loss, inputs, {}, (), self.weights)
        return pullback(self.weights, 1 if self.sens is None else self.sens)[1]


class ForwardValueAndGrad(Cell):
    def __init__(
        self,
        network: Any,
        weights: Any = None,
        get_all: bool = False,
        get_by_list: bool = False,
        sens_param: bool = False,
    ) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.weights = network, weights
        self.grad = GradOperation(get_all, get_by_list, sens_param)

    def construct(self, *inputs: Any) -> Any:
        return self.grad.with_value(self.network, self.weights, inputs, {})


class ParameterUpdate(Cell):
    def __init__(self, param: Parameter) -> None:
        super().__init__(auto_prefix=False)
        self._param = param

    def construct(self, x: Tensor) -> Tensor:
        self._param.set_data(x)
        return x


class DistributedGradReducer(Identity):
    """In a world of one, the gradients are their own sum and mean."""


class TrainOneStepCell(Cell):
    """Subclasses use `grad`, `weights`, `sens` and `grad_reducer` in a `construct` of their own."""

    reducer_flag, parallel_mode, mean, degree = False, "stand_alone", False, 1

    def __init__(
        self, network: Cell, optimizer: Any, sens: Any = None, return_grad: bool = False
    ) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.optimizer = network.set_grad(), optimizer
        self.weights = optimizer.parameters
        self.grad = GradOperation(get_by_list=True, sens_param=True)
        self.sens, self.return_grad = 1.0 if sens is None else sens, return_grad
        self.grad_reducer = Identity()

    def _loss_and_gradients(self, inputs: Any, sens: Any) -> tuple[Any, Any]:
        pullback = Pullback(self.network, inputs, {}, (), self.weights)
        return pullback.value, self.grad_reducer(pullback(self.weights, sens)[1])

    def construct(self, *inputs: Any) -> Any:
        loss, gradients = self._loss_and_gradients(inputs, self.sens)
        self.optimizer(gradients)
        if self.return_grad:
            return loss, {x.name: grad for x, grad in zip(self.weights, gradients, strict=True)}
        return loss


class FixedLossScaleUpdateCell(Cell):
    def __init__(self, loss_scale_value: float) -> None:
        super().__init__()
        self.loss_scale_value = loss_scale_value

    def get_loss_scale(self) -> float:
        return self.loss_scale_value

    def construct(self, loss_scale: Any, overflow: Any) -> Any:
        return overflow


class DynamicLossScaleUpdateCell(FixedLossScaleUpdateCell):
    """The scale shrinks at an overflow, and grows after `scale_window` steps without one."""

    def __init__(self, loss_scale_value: float, scale_factor: float, scale_window: int) -> None:
        super().__init__(loss_scale_value)
        self.scale_factor, self.scale_window = scale_factor, scale_window
        self.cur_iter = Parameter(Tensor(1, int32), "current_iterator_step")
        self.last_overflow_iter = Parameter(Tensor(0, int32), "last_overflow_iterator_step")

    def construct(self, loss_scale: Any, overflow: Any) -> Any:
        scale, now, last = state = unwrapped([loss_scale, self.cur_iter, self.last_overflow_iter])
        failed, due = xp.asarray(unwrapped(overflow)).reshape(()), now - last >= self.scale_window
        grown = xp.where(due, scale * self.scale_factor, scale)
        new_scale = xp.where(failed, xp.maximum(scale / self.scale_factor, 1), grown)
        store(state, [new_scale, now + 1, xp.where(failed | due, now, last)])
        return overflow


class TrainOneStepWithLossScaleCell(TrainOneStepCell):
    """Returns the loss, whether the gradients overflowed, and the scale."""

    is_distributed = gpu_target = False
    _operators: ClassVar = {
        "allreduce": lambda _: ops.AllReduce(),
        "less_equal": lambda _: ops.LessEqual(),
        "reduce_sum": lambda _: ops.ReduceSum(),
    }

    def __init__(self, network: Cell, optimizer: Any, scale_sense: Any) -> None:
        super().__init__(network, optimizer)
        self.hyper_map, self.base = HyperMap(), Tensor(1, float32)
        self.loss_scaling_manager = scale_sense if isinstance(scale_sense, Cell) else None
        if self.loss_scaling_manager is not None:
            scale_sense = scale_sense.get_loss_scale()
        self.scale_sense = Parameter(Tensor(scale_sense, float32), "scale_sense")
        if self.scale_sense.size != 1:
            raise ValueError(f"scale_sense has shape {scale_sense.shape}; expected one value")

    def construct(self, *inputs: Any) -> Any:
        scale = self.scale_sense.value()
        loss, gradients = self._loss_and_gradients(inputs, single := scale.reshape(()))
        gradients = tuple((x / single).astype(x.dtype) for x in gradients)
        found = self.get_overflow_status(None, gradients)
        overflow, optimizer = self.process_loss_scale(found), self.optimizer
        # A subclass's own `construct` has to be called, and so needs the answer here.
        if type(optimizer).construct is Stepping.construct:
            optimizer.step_unless(overflow, gradients)
        elif not overflow:
            optimizer(gradients)
        return loss, found, scale

    def set_sense_scale(self, sens: Tensor) -> None:
        self.scale_sense.set_data(sens)

    def start_overflow_check(self, pre_cond: Any, compute_input: Any) -> tuple[bool, Any]:
        return False, compute_input

    def get_overflow_status(self, status: Any, compute_output: Any) -> Any:
        return ~all_finite(compute_output)

    def process_loss_scale(self, overflow: Any) -> Any:
        manager = self.loss_scaling_manager
        return overflow if manager is None else manager(self.scale_sense, overflow)
