"""`mindspore.mint.nn`: layers with PyTorch's settings, parameter names and initial values."""

import math
from typing import Any

from opwire.mindspore import dtype as mstype
from opwire.mindspore.functions.registry import OPERATORS
from opwire.mindspore.initializers import Normal, Uniform, initializer
from opwire.mindspore.mint.functional import FUNCTIONS, LIFTED
from opwire.mindspore.nn import Cell
from opwire.mindspore.nn import Identity as Identity
from opwire.mindspore.nn.simple import REQUIRED, layer
from opwire.mindspore.parameters import Parameter
from opwire.nn.geometry import per_axis

_POOL = {"kernel_size": REQUIRED, "stride": None, "padding": 0}
# Each layer's function takes its settings in this order.
_SIMPLE: dict[str, tuple[str, dict[str, Any]]] = {
    **{
        name: (name.lower(), {})
        for name in "Hardsigmoid Hardswish LogSigmoid Mish ReLU SELU Sigmoid Tanh".split()  # noqa: SIM905
    },
    **{name: (name.lower(), {"inplace": False}) for name in ("ReLU6", "SiLU")},
    **{
        f"AdaptiveAvgPool{n}d": (f"adaptive_avg_pool{n}d", {"output_size": REQUIRED})
        for n in (1, 2, 3)
    },
    "AvgPool2d": (
        "avg_pool2d",
        {**_POOL, "ceil_mode": False, "count_include_pad": True, "divisor_override": None},
    ),
    "BCELoss": ("binary_cross_entropy", {"weight": None, "reduction": "mean"}),
    "BCEWithLogitsLoss": (
        "binary_cross_entropy_with_logits",
        {"weight": None, "reduction": "mean", "pos_weight": None},
    ),
    "CrossEntropyLoss": (
        "cross_entropy",
        {"weight": None, "ignore_index": -100, "reduction": "mean", "label_smoothing": 0.0},
    ),
    "ELU": ("elu", {"alpha": 1.0, "inplace": False}),
    "Flatten": ("flatten", {"start_dim": 1, "end_dim": -1}),
    "GELU": ("gelu", {"approximate": "none"}),
    "GLU": ("glu", {"dim": -1}),
    "KLDivLoss": ("kl_div", {"reduction": "mean", "log_target": False}),
    "L1Loss": ("l1_loss", {"reduction": "mean"}),
    "LogSoftmax": ("log_softmax", {"dim": None}),
    "MSELoss": ("mse_loss", {"reduction": "mean"}),
    "NLLLoss": ("nll_loss", {"weight": None, "ignore_index": -100, "reduction": "mean"}),
    "PixelShuffle": ("pixel_shuffle", {"upscale_factor": REQUIRED}),
    "SmoothL1Loss": ("smooth_l1_loss", {"reduction": "mean", "beta": 1.0}),
    "Softmax": ("softmax", {"dim": None}),
    "Upsample": (
        "interpolate",
        {
            "size": None, "scale_factor": None, "mode": "nearest", "align_corners": None,
            "recompute_scale_factor": None,
        },
    ),
}  # fmt: skip
for _name, (_function, _settings) in _SIMPLE.items():
    globals()[_name] = layer(_name, FUNCTIONS[_function], **_settings)
    globals()[_name].__module__ = __name__
MaxPool2d = layer(
    "MaxPool2d", OPERATORS["max_pool2d"],
    kernel_size=1, stride=None, padding=0, dilation=1, return_indices=False, ceil_mode=False,
)  # fmt: skip
MaxPool2d.__module__ = __name__


def _made(name: str, init: Any, shape: Any, dtype: Any, trained: bool = True) -> Parameter:
    return Parameter(initializer(init, shape, dtype or mstype.float32), name, trained)


class Dropout(Cell):
    _function = "dropout"

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        self.p, self.inplace = p, inplace

    def construct(self, input: Any) -> Any:
        return LIFTED[self._function](input, self.p, self.training, self.inplace)


class Dropout2d(Dropout):
    _function = "dropout2d"


class Linear(Cell):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        weight_init: Any = None,
        bias_init: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        usual = Uniform(in_features**-0.5)
        weight_init, bias_init = (usual if x is None else x for x in (weight_init, bias_init))
        self.weight = _made("weight", weight_init, (out_features, in_features), dtype)
        self.bias = _made("bias", bias_init, (out_features,), dtype) if bias else None

    def construct(self, input: Any) -> Any:
        return LIFTED["linear"](input, self.weight, self.bias)


class Conv2d(Cell):
    _rank = 2

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis("kernel_size", kernel_size, self._rank)
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.padding_mode = padding_mode
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        usual = Uniform(math.prod(shape[1:]) ** -0.5)
        self.weight = _made("weight", usual, shape, dtype)
        self.bias = _made("bias", usual, (out_channels,), dtype) if bias else None

    def construct(self, input: Any) -> Any:
        padding = self.padding
        if self.padding_mode != "zeros":
            amounts = [n for n in per_axis("padding", padding, self._rank)[::-1] for _ in range(2)]
            input, padding = LIFTED["pad"](input, amounts, self.padding_mode), 0
        how = self.stride, padding, self.dilation, self.groups
        return LIFTED[f"conv{self._rank}d"](input, self.weight, self.bias, *how)


class Conv1d(Conv2d):
    _rank = 1


class Conv3d(Conv2d):
    _rank = 3


class Embedding(Cell):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        _weight: Any = None,
        _freeze: bool = False,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx, init = padding_idx, Normal(1.0) if _weight is None else _weight
        self.weight = _made("weight", init, (num_embeddings, embedding_dim), dtype, not _freeze)
        if padding_idx is not None and _weight is None:
            self.weight[padding_idx] = 0

    def construct(self, input: Any) -> Any:
        return LIFTED["embedding"](input, self.weight, self.padding_idx)


class _Norm(Cell):
    def __init__(self, shape: Any, eps: float, weight: bool, bias: bool, dtype: Any) -> None:
        super().__init__()
        self.eps = eps
        self.weight = _made("weight", "ones", shape, dtype) if weight else None
        self.bias = _made("bias", "zeros", shape, dtype) if weight and bias else None


class LayerNorm(_Norm):
    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-05,
        elementwise_affine: bool = True,
        bias: bool = True,
        dtype: Any = None,
    ) -> None:
        shape = (normalized_shape,) if isinstance(normalized_shape, int) else normalized_shape
        super().__init__(tuple(shape), eps, elementwise_affine, bias, dtype)
        self.normalized_shape = tuple(shape)

    def construct(self, input: Any) -> Any:
        return LIFTED["layer_norm"](input, self.normalized_shape, self.weight, self.bias, self.eps)


class GroupNorm(_Norm):
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-05,
        affine: bool = True,
        dtype: Any = None,
    ) -> None:
        super().__init__((num_channels,), eps, affine, True, dtype)
        self.num_groups, self.num_channels = num_groups, num_channels

    def construct(self, input: Any) -> Any:
        return LIFTED["group_norm"](input, self.num_groups, self.weight, self.bias, self.eps)


class BatchNorm2d(_Norm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-05,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        dtype: Any = None,
    ) -> None:
        super().__init__((num_features,), eps, affine, True, dtype)
        self.num_features, self.momentum = num_features, float(momentum)
        for name, init, shape, kind in (
            ("running_mean", "zeros", (num_features,), dtype),
            ("running_var", "ones", (num_features,), dtype),
            ("num_batches_tracked", "zeros", (), mstype.int64),
        ):
            setattr(
                self, name, _made(name, init, shape, kind, False) if track_running_stats else None
            )

    def construct(self, input: Any) -> Any:
        if self.training and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
        operands = self.running_mean, self.running_var, self.weight, self.bias
        from_batch = self.training or self.running_mean is None
        return LIFTED["batch_norm"](input, *operands, from_batch, self.momentum, self.eps)


class BatchNorm1d(BatchNorm2d):
    pass


class BatchNorm3d(BatchNorm2d):
    pass
