"""Normalisation layers."""

from typing import Any, ClassVar

import opwire.array_api as xp
from opwire import nn
from opwire.array_api.arguments import at_least, integers, require_choice, wrap_axis
from opwire.array_api.promotion import wide
from opwire.mindspore import ops
from opwire.mindspore.dtype import Type, float32
from opwire.mindspore.initializers import initializer
from opwire.mindspore.nn.cell import Cell
from opwire.mindspore.nn.simple import require_rank
from opwire.mindspore.parameters import Parameter
from opwire.mindspore.tensors import lifted, unwrapped
from opwire.nn.standardizing import normalized

__all__ = [
    "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "GlobalBatchNorm", "GroupNorm", "InstanceNorm1d",
    "InstanceNorm2d", "InstanceNorm3d", "LayerNorm", "SyncBatchNorm",
]  # fmt: skip


class _Affine(Cell):
    def _make_affine(self, shape: Any, gamma: Any, beta: Any, dtype: Type, trained: bool) -> None:
        self.gamma = Parameter(initializer(gamma, shape, dtype), "gamma", trained)
        self.beta = Parameter(initializer(beta, shape, dtype), "beta", trained)

    def _affine(self) -> tuple[xp.Tensor, xp.Tensor]:
        return self.gamma.to_opwire(), self.beta.to_opwire()


class _BatchNorm(_Affine):
    _ranks: tuple[int, ...] = (2, 3, 4, 5)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.9,
        affine: bool = True,
        gamma_init: Any = "ones",
        beta_init: Any = "zeros",
        moving_mean_init: Any = "zeros",
        moving_var_init: Any = "ones",
        use_batch_statistics: bool | None = None,
        data_format: str = "NCHW",
        dtype: Type = float32,
    ) -> None:
        super().__init__()
        require_choice(f"{self.cls_name}: data_format", data_format, ("NCHW", "NHWC"))
        if not 0 <= momentum <= 1:
            raise ValueError(f"{self.cls_name}: momentum is {momentum}; expected 0 to 1")
        self.num_features = size = at_least(1, f"{self.cls_name}: num_features", num_features)
        # As in MindSpore, the attribute is the weight of the new batch.
        self.eps, self.momentum = eps, 1 - momentum
        self.use_batch_statistics, self.format = use_batch_statistics, data_format
        self.moving_mean = Parameter(initializer(moving_mean_init, size, dtype), "mean", False)
        self.moving_variance = Parameter(
            initializer(moving_var_init, size, dtype), "variance", False
        )
        self._make_affine(size, gamma_init, beta_init, dtype, affine)

    @lifted
    def construct(self, x: xp.Tensor) -> xp.Tensor:
        require_rank(self, x.shape, *self._ranks)
        if self.format == "NHWC":
            return xp.moveaxis(self._normalize(xp.moveaxis(x, -1, 1)), 1, -1)
        return self._normalize(x)

    def _normalize(self, x: xp.Tensor) -> xp.Tensor:
        fresh = self.training if self.use_batch_statistics is None else self.use_batch_statistics
        if fresh and x.size == x.shape[1]:
            # MindSpore takes a single value for each channel. Two equal ones have its statistics.
            return self._normalize(xp.concat([x, x]))[:1]
        running = self.moving_mean.to_opwire(), self.moving_variance.to_opwire()
        return nn.batch_norm(x, *running, *self._affine(), fresh, self.momentum, self.eps)

    def extend_repr(self) -> str:
        return f"num_features={self.num_features}, eps={self.eps}, momentum={1 - self.momentum:g}"


class BatchNorm1d(_BatchNorm):
    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    _ranks: tuple[int, ...] = (4,)


class _BatchNormOfVolumes(BatchNorm2d):
    _ranks = (4, 5)


class BatchNorm3d(Cell):
    """MindSpore keeps its parameters in a child, and checkpoints have that name."""

    def __init__(self, *args: Any, data_format: str = "NCDHW", **kwargs: Any) -> None:
        super().__init__()
        require_choice("BatchNorm3d: data_format", data_format, ("NCDHW",))
        self.bn2d = _BatchNormOfVolumes(*args, **kwargs)

    def construct(self, x: Any) -> Any:
        require_rank(self, x.shape, 5)
        return self.bn2d(x)


class SyncBatchNorm(_BatchNorm):
    """In a world of one, there is nobody to share statistics with."""

    def __init__(self, *args: Any, process_groups: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


class GlobalBatchNorm(_BatchNorm):
    def __init__(self, *args: Any, device_num_each_group: int = 2, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


class _InstanceNorm(_BatchNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        gamma_init: Any = "ones",
        beta_init: Any = "zeros",
        dtype: Type = float32,
    ) -> None:
        super().__init__(
            num_features, eps, 1 - momentum, affine, gamma_init, beta_init, dtype=dtype
        )

    def _normalize(self, x: xp.Tensor) -> xp.Tensor:
        # Each sample has its own statistics in evaluation too, so the moving ones are only kept.
        moving = [self.moving_mean, self.moving_variance] if self.training else [None, None]
        mean, variance = unwrapped(moving)
        return nn.instance_norm(x, mean, variance, *self._affine(), True, self.momentum, self.eps)


class InstanceNorm1d(_InstanceNorm):
    _ranks = (3,)


class InstanceNorm2d(_InstanceNorm):
    _ranks = (4,)


class InstanceNorm3d(_InstanceNorm):
    _ranks = (5,)


class LayerNorm(_Affine):
    """Statistics are taken from `begin_norm_axis` on, whatever `normalized_shape` covers."""

    _operators: ClassVar = {
        "layer_norm": lambda x: ops.LayerNorm(x.begin_norm_axis, x.begin_params_axis, x.epsilon)
    }

    def __init__(
        self,
        normalized_shape: Any,
        begin_norm_axis: int = -1,
        begin_params_axis: int = -1,
        gamma_init: Any = "ones",
        beta_init: Any = "zeros",
        epsilon: float = 1e-7,
        dtype: Type = float32,
    ) -> None:
        super().__init__()
        self.normalized_shape, self.epsilon = normalized_shape, epsilon
        self.begin_norm_axis, self.begin_params_axis = begin_norm_axis, begin_params_axis
        shape = integers("LayerNorm: normalized_shape", normalized_shape)
        self._make_affine(shape, gamma_init, beta_init, dtype, True)

    @lifted
    def construct(self, input_x: xp.Tensor) -> xp.Tensor:
        x, (gamma, beta) = input_x, self._affine()
        if x.shape[self.begin_params_axis :] != gamma.shape:
            raise ValueError(
                f"mindspore.nn.LayerNorm: the input has shape {x.shape}; expected {gamma.shape} "
                f"from axis {self.begin_params_axis} on"
            )
        axes = tuple(range(wrap_axis(self.begin_norm_axis, x.shape), x.ndim))
        if len(axes) == gamma.ndim:
            return nn.layer_norm(x, gamma.shape, gamma, beta, self.epsilon)
        return normalized(x, wide(gamma), wide(beta), axes=axes, eps=self.epsilon)[0]

    def extend_repr(self) -> str:
        return f"normalized_shape={self.normalized_shape}, epsilon={self.epsilon}"


class GroupNorm(_Affine):
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        gamma_init: Any = "ones",
        beta_init: Any = "zeros",
        dtype: Type = float32,
    ) -> None:
        super().__init__()
        if num_channels % at_least(1, "GroupNorm: num_groups", num_groups):
            raise ValueError(
                f"GroupNorm: {num_groups} groups do not divide {num_channels} channels"
            )
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        self._make_affine(num_channels, gamma_init, beta_init, dtype, affine)

    @lifted
    def construct(self, x: xp.Tensor) -> xp.Tensor:
        return nn.group_norm(x, self.num_groups, *self._affine(), self.eps)

    def extend_repr(self) -> str:
        return f"num_groups={self.num_groups}, num_channels={self.num_channels}"
