"""The class forms: `ops.Concat(axis)(tensors)` is `ops.concat(tensors, axis)`."""

from functools import partial
from typing import Any

import opwire.array_api as xp
from opwire import random
from opwire.array_api.arguments import integers
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.mindspore import release
from opwire.mindspore.functions.random import draw_options, sequence
from opwire.mindspore.functions.registry import OPERATORS, Ints
from opwire.mindspore.later import FUNCTIONS
from opwire.mindspore.ops.primitive import CLASSES, REQUIRED, define, ignoring, only
from opwire.nn import overflow
from opwire.prims.dtypes import float32, int32, int64


def _product(x1: Tensor, x2: Tensor, transpose_a: bool, transpose_b: bool) -> Any:
    return OPERATORS["bmm"](x1.mT if transpose_a else x1, x2.mT if transpose_b else x2)


def _position(name: str, x: Tensor, axis: int, output_type: Any) -> Tensor:
    return cast(OPERATORS[name](x, axis), output_type)


def _with_value(name: str, x: Tensor, axis: int, keep_dims: bool) -> tuple[Tensor, Tensor]:
    index, value = OPERATORS[name](x, axis, keep_dims)
    return index if release.is_old() else cast(index, int64), value


def _scan(name: str, x: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    x = xp.flip(x, axis) if reverse else x
    found = getattr(xp, name)(x, axis, dtype=x.dtype, include_initial=exclusive)
    if exclusive:
        found = xp.moveaxis(xp.moveaxis(found, axis, 0)[:-1], 0, axis)
    return xp.flip(found, axis) if reverse else found


def _reduce_sum(x: Tensor, axis: Any = (), *, keep_dims: bool, skip_mode: bool) -> Any:
    return x if skip_mode and axis in ((), []) else OPERATORS["reduce_sum"](x, axis, keep_dims)


def _strided_slice(x: Tensor, begin: Ints, end: Ints, strides: Ints, **masks: int) -> Any:
    if not any(masks.values()):
        return OPERATORS["strided_slice"](x, begin, end, strides)
    key: list[Any] = []
    parts = integers("begin", begin), integers("end", end), integers("strides", strides)
    for place, (start, stop, step) in enumerate(zip(*parts, strict=True)):
        on = {name.removesuffix("_mask") for name, mask in masks.items() if mask >> place & 1}
        span = slice(None if "begin" in on else start, None if "end" in on else stop, step)
        special = {"ellipsis": ..., "new_axis": None, "shrink_axis": start}
        key.append(next((item for name, item in special.items() if name in on), span))
    return x[tuple(key)]


def _unstack(x: Tensor, axis: int, num: int | None) -> Any:
    if num not in (None, x.shape[axis]):
        raise ValueError(f"num is {num}; expected None or {x.shape[axis]}")
    return OPERATORS["unstack"](x, axis)


def _depth_to_space(x: Tensor, block_size: int) -> Tensor:
    (n, c, h, w), r = x.shape, block_size
    blocks = x.reshape(n, r, r, c // r**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    return blocks.reshape(n, c // r**2, h * r, w * r)


def _space_to_depth(x: Tensor, block_size: int) -> Tensor:
    (n, c, h, w), r = x.shape, block_size
    blocks = x.reshape(n, c, h // r, r, w // r, r).transpose(0, 3, 5, 1, 2, 4)
    return blocks.reshape(n, c * r**2, h // r, w // r)


def _listed(values: Any) -> Any:
    return values.tolist() if isinstance(values, Tensor) else values


def _mirror_pad(x: Tensor, paddings: Any, mode: str) -> Tensor:
    for axis, (before, after) in enumerate(_listed(paddings)):
        extent, skip = x.shape[axis], {"REFLECT": 1, "SYMMETRIC": 0}[mode.upper()]
        if not 0 <= min(before, after) <= max(before, after) <= extent - skip:
            raise ValueError(
                f"axis {axis} is padded by {before, after}; expected 0 to {extent - skip}"
            )
        if before or after:
            back, lead = xp.flip(x, axis), (slice(None),) * axis
            first = back[(*lead, slice(extent - skip - before, extent - skip))]
            x = xp.concat([first, x, back[(*lead, slice(skip, skip + after))]], axis)
    return x


def _pad(x: Tensor, paddings: Any, constant_value: Any = None, *, mode: str) -> Any:
    named = "replicate" if mode == "edge" else mode
    return OPERATORS["pad"](x, _listed(paddings), named, _listed(constant_value))


def _uniform(shape: Ints, *bounds: Any, seed: int, seed2: int) -> Tensor:
    source = sequence(f"Uniform {seed2}", seed if seed or seed2 else None)
    if not bounds:
        return random.random(**draw_options(shape, float32, source))
    return random.integers(*bounds, **draw_options(shape, int32, source, *bounds))


def _float_status(x: Tensor) -> Tensor:
    return cast(~xp.all(xp.isfinite(x)), float32)[None]


def _without_nan(x: Any, y: Any) -> Any:
    zero = OPERATORS["equal"](y, 0)
    return OPERATORS["select"](zero, 0, OPERATORS["div"](x, OPERATORS["select"](zero, 1, y)))


# Those with no settings, whose function has the same name but for capitals and underscores.
_BY_LETTERS = {name.replace("_", ""): name for name in FUNCTIONS}
for _name in """
    Abs ACos Acosh Add AddN Asin Asinh Assign AssignAdd AssignSub Atan Atan2 Atanh BitwiseAnd
    BitwiseOr BitwiseXor Cast Ceil Complex Conj Cos Cosh Dense Diag Div DType Equal Erf Erfc Erfinv
    Exp ExpandDims Expm1 Eye FastGeLU Fill Floor FloorDiv FloorMod GatherD GatherNd Ger Greater
    GreaterEqual Imag Inv Invert IsFinite IsInf IsNan Lerp Less LessEqual Lgamma LinSpace Log Log1p
    LogicalAnd LogicalNot LogicalOr LogicalXor MaskedFill MaskedScatter MaskedSelect Maximum
    Minimum Mish Mul Neg NonZero NotEqual Ones OnesLike Pow PReLU Rank Real Reciprocal ReLU ReLU6
    Reshape Round Rsqrt ScalarCast ScalarToArray ScalarToTensor ScatterNd Select SeLU Shape Sigmoid
    Sign SiLU Sin Sinh Size Slice Softplus Softsign Sqrt Square StopGradient Sub Tan Tanh
    TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub TensorScatterUpdate Tile
    Transpose Trunc TruncateDiv TruncateMod TupleToArray Unique UnsortedSegmentMax
    UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum Xlogy Zeros ZerosLike
""".split():  # noqa: SIM905
    define(_name, _BY_LETTERS[_name.lower()])
for _name, _function in {
    "HSigmoid": "hardsigmoid", "HSwish": "hardswish", "MatrixDeterminant": "det", "Mod": "fmod",
    "RealDiv": "tensor_div", "Rint": "round", "TensorAdd": "add",
}.items():  # fmt: skip
    define(_name, _function)
for _name, _function in {
    "Mean": "mean", "Max": "amax", "Min": "amin", "Prod": "prod", "All": "all", "Any": "any",
}.items():  # fmt: skip
    define(f"Reduce{_name}", OPERATORS[_function], keep_dims=False)
for _name in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Update"):
    define(
        f"Scatter{_name}", ignoring(f"scatter_{_name.lower()}", "use_locking"), use_locking=False
    )
    define(f"ScatterNd{_name}", f"scatter_nd_{_name.lower()}", use_locking=False)
for _name in ("Concat", "Stack"):
    define(_name, _name.lower(), axis=0)
for _name in ("MatMul", "BatchMatMul"):
    define(_name, _product, transpose_a=False, transpose_b=False)
for _name in ("max", "min"):
    define(f"Arg{_name}", partial(_position, f"arg{_name}"), axis=-1, output_type=int32)
    define(f"Arg{_name.title()}WithValue", partial(_with_value, _name), axis=0, keep_dims=False)
for _name in ("Sum", "Prod"):
    _function = f"cumulative_{_name.lower()}"
    define(f"Cum{_name}", partial(_scan, _function), exclusive=False, reverse=False)
for _name in ("Tril", "Triu"):
    define(_name, _name.lower(), diagonal=0)
for _name in ("UniformReal", "UniformInt"):
    define(_name, _uniform, seed=0, seed2=0)

define("BroadcastTo", "broadcast_to", shape=REQUIRED)
define("Cdist", "cdist", p=2.0)
define("Cholesky", "cholesky", upper=False)
define("DepthToSpace", _depth_to_space, block_size=REQUIRED)
define("DivNoNan", _without_nan)
define("Einsum", lambda operands, equation: xp.einsum(equation, *operands), equation=REQUIRED)
define("Flatten", OPERATORS["flatten"])
define("FloatStatus", _float_status)
define("Gather", "gather", batch_dims=0)
define("Identity", lambda x: x)
define("IndexAdd", "index_add", axis=REQUIRED, use_lock=True, check_index_bound=True)
define("InplaceAdd", "inplace_add", indices=REQUIRED)
define("InplaceUpdate", "inplace_update", indices=REQUIRED)
define("Logit", lambda x, eps: FUNCTIONS["logit"](x, None if eps < 0 else eps), eps=-1.0)
define("LpNorm", OPERATORS["norm"], axis=REQUIRED, p=2, keep_dims=False, epsilon=1e-12)
define("MatrixInverse", only("inverse", adjoint=False), adjoint=False)
define("Meshgrid", "meshgrid", indexing="xy")
define("MirrorPad", _mirror_pad, mode="REFLECT")
define("NPUAllocFloatStatus", lambda: overflow.watch(xp.zeros(()).device))
define("NPUClearFloatStatus", lambda status: overflow.clear(status.device))
define("NPUGetFloatStatus", overflow.read)
define("OneHot", "one_hot", axis=-1)
define("Pad", "pad", paddings=REQUIRED)
define("PadV3", only(_pad, paddings_contiguous=True), mode="constant", paddings_contiguous=True)
define("Range", ignoring(OPERATORS["range"], "maxlen"), maxlen=1000000)
define("ReduceSum", _reduce_sum, keep_dims=False, skip_mode=False)
define(
    "ReduceStd",
    lambda x, axis, unbiased, keep_dims: FUNCTIONS["std_mean"](x, axis, unbiased, keep_dims),
    axis=(),
    unbiased=True,
    keep_dims=False,
)
define("ReverseSequence", "reverse_sequence", seq_dim=REQUIRED, batch_dim=0)
define("ReverseV2", "reverse", axis=REQUIRED)
define("Sort", "sort", axis=-1, descending=False)
define("SpaceToDepth", _space_to_depth, block_size=REQUIRED)
define("Split", "split", axis=0, output_num=1)
define("SquaredDifference", lambda x, y: xp.square(OPERATORS["sub"](x, y)))
define("Squeeze", "squeeze", axis=())
define("StandardLaplace", "standard_laplace", seed=0, seed2=0)
define("StandardNormal", "standard_normal", seed=0, seed2=0)
define(
    "StridedSlice",
    _strided_slice,
    **{f"{name}_mask": 0 for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")},
)
define("TensorScatterElements", "tensor_scatter_elements", axis=0, reduction="none")
define("TensorShape", lambda x: xp.asarray(x.shape, int64, device=x.device))
define("TopK", "top_k", sorted=True)
define("Unstack", _unstack, axis=0, num=None)
CLASSES.update(GatherV2=CLASSES["Gather"], Pack=CLASSES["Stack"], Unpack=CLASSES["Unstack"])
