"""The class forms: `ops.Concat(axis)(tensors)` is `ops.concat(tensors, axis)`."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import opwire.array_api as xp
from opwire import nn
from opwire.array_api.promotion import cast
from opwire.mindspore.functions.layers import pooling_geometry
from opwire.mindspore.functions.registry import OPERATORS, require_tensor
from opwire.mindspore.tensors import lifted
from opwire.prims.dtypes import int32

CLASSES: dict[str, type] = {}


class Primitive:
    """An operator whose settings are given first, and its tensors later."""

    def __repr__(self) -> str:
        return f"Prim[{type(self).__name__}]"


def _define(name: str, function: str | Callable[..., Any], **defaults: Any) -> None:
    """The constructor takes `defaults`, in order, and each call passes them on by keyword."""
    call = lifted(OPERATORS[function] if isinstance(function, str) else function)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [inspect.Parameter(key, kind, default=value) for key, value in defaults.items()]
    )

    def remember(self: Primitive, *args: Any, **kwargs: Any) -> None:
        vars(self).update(defaults, **signature.bind(*args, **kwargs).arguments)

    def run(self: Primitive, *args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs, **{key: getattr(self, key) for key in defaults})

    members = {"__init__": remember, "__call__": run, "__signature__": signature}
    CLASSES[name] = type(name, (Primitive,), members)


def _product(x1: xp.Tensor, x2: xp.Tensor, transpose_a: bool, transpose_b: bool) -> Any:
    require_tensor("x1", x1)
    require_tensor("x2", x2)
    return OPERATORS["bmm"](x1.mT if transpose_a else x1, x2.mT if transpose_b else x2)


def _position(name: str, x: xp.Tensor, axis: int, output_type: Any) -> xp.Tensor:
    return cast(OPERATORS[name](x, axis), output_type)


def _max_pool(x: xp.Tensor, kernel_size: Any, strides: Any, pad_mode: str) -> xp.Tensor:
    return nn.max_pool2d(x, *pooling_geometry(x, kernel_size, strides, pad_mode))


def _bias_add(x: xp.Tensor, bias: xp.Tensor) -> Any:
    return OPERATORS["add"](x, bias.reshape(x.shape[1], *[1] * (x.ndim - 2)))


# Those with no settings, whose function has the same name but for capitals and underscores.
_BY_LETTERS = {name.replace("_", ""): name for name in OPERATORS}
for _name in """
    Abs ACos Add AddN Asin Assign AssignAdd AssignSub Atan Atan2 Cast Ceil Cos Cosh CumProd CumSum
    Div DType Equal Erf Exp ExpandDims Expm1 Eye Fill Flatten Floor FloorDiv FloorMod Gather GatherD
    GatherNd Greater GreaterEqual IsFinite IsInf IsNan Less LessEqual LinSpace Log Log1p LogicalAnd
    LogicalNot LogicalOr MaskedFill MaskedSelect Maximum Minimum Mish Mul Neg NotEqual Ones OnesLike
    Pow Rank Reciprocal ReLU ReLU6 Reshape Round Rsqrt ScatterAdd ScatterNd ScatterNdAdd
    ScatterNdUpdate ScatterSub ScatterUpdate Select SeLU Shape Sigmoid Sign Sin Sinh Size Slice Sqrt
    Square StridedSlice Sub Tan Tanh TensorScatterAdd TensorScatterUpdate Tile Transpose Trunc
    Unique UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentSum Zeros ZerosLike
""".split():  # noqa: SIM905
    _define(_name, _BY_LETTERS[_name.lower()])
for _name, _function in {
    "Sum": "reduce_sum", "Mean": "mean", "Max": "amax", "Min": "amin", "Prod": "prod",
    "All": "all", "Any": "any",
}.items():  # fmt: skip
    _define(f"Reduce{_name}", _function, keep_dims=False)
for _name in ("Concat", "Stack", "Unstack"):
    _define(_name, _name.lower(), axis=0)
for _name in ("MatMul", "BatchMatMul"):
    _define(_name, _product, transpose_a=False, transpose_b=False)
for _name in ("Argmax", "Argmin"):
    _define(_name, partial(_position, _name.lower()), axis=-1, output_type=int32)
_define("ArgMaxWithValue", "max", axis=0, keep_dims=False)
_define("ArgMinWithValue", "min", axis=0, keep_dims=False)
_define("AvgPool", "avg_pool2d", kernel_size=1, strides=1, pad_mode="valid")
_define("MaxPool", _max_pool, kernel_size=1, strides=1, pad_mode="valid")
_define("BiasAdd", _bias_add)
_define("BroadcastTo", "broadcast_to", shape=inspect.Parameter.empty)
_define("GeLU", partial(OPERATORS["gelu"], approximate="tanh"))
_define("LogSoftmax", "log_softmax", axis=-1)
_define("OneHot", "one_hot", axis=-1)
_define("Pad", "pad", paddings=inspect.Parameter.empty)
_define("RealDiv", "div")
_define("Softmax", "softmax", axis=-1)
_define("Sort", "sort", axis=-1, descending=False)
_define("Split", "split", axis=0, output_num=1)
_define("Squeeze", "squeeze", axis=())
_define("StandardNormal", "standard_normal", seed=0, seed2=0)
_define("TopK", "top_k", sorted=True)
