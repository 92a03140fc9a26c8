"""`mindspore.amp`: mixed precision and loss scaling."""

from collections.abc import Iterable
from typing import Any

import opwire.array_api as xp
from opwire.array_api.arguments import require_choice
from opwire.array_api.promotion import cast
from opwire.mindspore import nn
from opwire.mindspore.dtype import Type, float16, float32, int32
from opwire.mindspore.nn.wrappers import all_finite as all_finite
from opwire.mindspore.parameters import Parameter
from opwire.mindspore.tensors import Tensor, lifted, unwrapped
from opwire.optim.steps import store
from opwire.transforms.compiling.walk import Declared
from opwire.transforms.trees import map_leaves

_LEVELS = ("O0", "O1", "O2", "O3", "auto")


def get_white_list() -> list[type]:
    """The layers that level O1 runs in 16 bits."""
    transposed = nn.Conv1dTranspose, nn.Conv2dTranspose, nn.Conv3dTranspose
    return [
        nn.Conv1d,
        nn.Conv2d,
        nn.Conv3d,
        *transposed,
        nn.Dense,
        nn.LSTMCell,
        nn.RNNCell,
        nn.GRUCell,
    ]


def get_black_list() -> list[type]:
    """The layers that level O2 leaves in float32."""
    return [nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.LayerNorm]


def custom_mixed_precision(
    network: nn.Cell,
    *,
    white_list: Iterable[type] | None = None,
    black_list: Iterable[type] | None = None,
    dtype: Type = float16,
) -> nn.Cell:
    """Use `dtype` only in the layers of `white_list`, or in all but those of `black_list`."""
    if (white_list is None) == (black_list is None):
        raise ValueError("custom_mixed_precision: expected either white_list or black_list")
    inside, outside = (dtype, float32) if black_list is None else (float32, dtype)
    kinds = tuple(white_list or black_list or ())
    if black_list is not None:
        network.to_float(dtype)
    for _, cell in network.cells_and_names():
        if isinstance(cell, kinds):
            cell.to_float(inside).cast_outputs(outside)
    return network.cast_outputs(float32)


def auto_mixed_precision(network: nn.Cell, amp_level: str = "O0", dtype: Type = float16) -> nn.Cell:
    require_choice("amp_level", amp_level, _LEVELS)
    if amp_level in ("O1", "auto"):
        return custom_mixed_precision(network, white_list=get_white_list(), dtype=dtype)
    if amp_level == "O0":
        return network
    spared = get_black_list() if amp_level == "O2" else []
    return custom_mixed_precision(network, black_list=spared, dtype=dtype)


class LossScaleManager:
    """Says how `Model` and `build_train_network` scale the loss."""

    def get_loss_scale(self) -> float:
        raise NotImplementedError

    def get_update_cell(self) -> Any:
        raise NotImplementedError

    def update_loss_scale(self, overflow: bool) -> None:
        """`Model` calls it after each step."""


class FixedLossScaleManager(LossScaleManager):
    """Without `drop_overflow_update`, the optimiser's own `loss_scale` must undo the scale."""

    def __init__(self, loss_scale: float = 128.0, drop_overflow_update: bool = True) -> None:
        if loss_scale < 1:
            raise ValueError(f"the loss scale is {loss_scale}; expected 1 or more")
        self.loss_scale, self._drops = loss_scale, drop_overflow_update

    def get_loss_scale(self) -> float:
        return self.loss_scale

    def get_drop_overflow_update(self) -> bool:
        return self._drops

    def get_update_cell(self) -> Any:
        return nn.FixedLossScaleUpdateCell(self.loss_scale) if self._drops else None


class DynamicLossScaleManager(FixedLossScaleManager):
    def __init__(
        self, init_loss_scale: float = 2**24, scale_factor: float = 2, scale_window: int = 2000
    ) -> None:
        super().__init__(init_loss_scale)
        self.scale_factor, self.scale_window = scale_factor, scale_window
        self._good_steps = 0

    def update_loss_scale(self, overflow: bool) -> None:
        self._good_steps = 0 if overflow else self._good_steps + 1
        if overflow:
            self.loss_scale = max(self.loss_scale / self.scale_factor, 1)
        elif self._good_steps % self.scale_window == 0:
            self.loss_scale *= self.scale_factor

    def get_update_cell(self) -> Any:
        return nn.DynamicLossScaleUpdateCell(self.loss_scale, self.scale_factor, self.scale_window)


def build_train_network(
    network: nn.Cell,
    optimizer: Any,
    loss_fn: Any = None,
    level: str = "O0",
    boost_level: str = "O0",
    *,
    cast_model_type: Type | None = None,
    keep_batchnorm_fp32: bool | None = None,
    loss_scale_manager: Any = ...,
) -> nn.Cell:
    """A cell that takes one training step. The keywords override what `level` implies."""
    require_choice("level", level, _LEVELS)
    require_choice("boost_level", boost_level, ("O0",))
    if (cast_model_type or (float16 if level in ("O2", "O3") else float32)) != float32:
        keeps = level == "O2" if keep_batchnorm_fp32 is None else keep_batchnorm_fp32
        auto_mixed_precision(network, "O2" if keeps else "O3", cast_model_type or float16)
    elif level in ("O1", "auto"):
        auto_mixed_precision(network, level)
    if loss_fn is not None:
        network = nn.WithLossCell(network, loss_fn)
    manager = loss_scale_manager
    if manager is ...:
        manager = DynamicLossScaleManager() if level == "O2" else None
    if manager and (update := manager.get_update_cell()) is not None:
        return nn.TrainOneStepWithLossScaleCell(network, optimizer, update).set_train()
    return nn.TrainOneStepCell(network, optimizer, manager and manager.get_loss_scale()).set_train()


class LossScaler:
    """For a training step that the user writes: `scale` the loss, and `unscale` the gradients."""


class StaticLossScaler(LossScaler):
    def __init__(self, scale_value: float) -> None:
        if scale_value < 1:
            raise ValueError(f"the loss scale is {scale_value}; expected 1 or more")
        self.scale_value = Parameter(Tensor(scale_value, float32), "scale_value")

    @lifted
    def scale(self, inputs: Any) -> Any:
        return map_leaves(lambda x: cast(x * self.scale_value.to_opwire(), x.dtype), inputs)

    @lifted
    def unscale(self, inputs: Any) -> Any:
        return map_leaves(lambda x: cast(x / self.scale_value.to_opwire(), x.dtype), inputs)

    def adjust(self, grads_finite: Any) -> bool:
        return False


class DynamicLossScaler(StaticLossScaler, Declared):
    _guarded_values = ("scale_factor", "scale_window")
    _guarded_children, _guarded_methods, _children = "_children", (), ()

    def __init__(self, scale_value: float, scale_factor: int, scale_window: int) -> None:
        super().__init__(scale_value)
        self.scale_factor, self.scale_window = scale_factor, scale_window
        self.counter = Parameter(Tensor(0, int32), "counter")

    def adjust(self, grads_finite: Any) -> bool:
        scale, count = state = unwrapped([self.scale_value, self.counter])
        finite, grown = xp.asarray(unwrapped(grads_finite)), scale * self.scale_factor
        grown = xp.where((count == self.scale_window - 1) & xp.isfinite(grown), grown, scale)
        new_scale = xp.where(finite, grown, xp.maximum(scale / self.scale_factor, 1))
        store(state, [new_scale, xp.where(finite, (count + 1) % self.scale_window, 0)])
        return True
