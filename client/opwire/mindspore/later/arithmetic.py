"""Later arithmetic, reductions and products."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import opwire.array_api as xp
from opwire import linalg, prims
from opwire.array_api.arguments import require_choice
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.mindspore.functions import elementwise, reductions
from opwire.mindspore.functions.promotion import promoted
from opwire.mindspore.functions.reductions import axes_of
from opwire.mindspore.functions.registry import OPERATORS, Ints, Operand, add_later, later
from opwire.prims import dtypes
from opwire.prims.dtypes import INEXACT, DType, float32, int32, int64


def inexact(x: Tensor) -> Tensor:
    return x if x.dtype in INEXACT else cast(x, float32)


def widened_integers(x: Tensor, dtype: DType | None) -> Tensor:
    """`x` as release 2 sums or multiplies it."""
    return cast(x, dtype if dtype is not None else x.dtype if x.dtype in INEXACT else int64)


def scale_like(x: Any, y: Any) -> tuple[Tensor, Tensor]:
    """As `promoted`, but a tensor of shape () widens only a dtype of another kind."""
    if isinstance(x, Tensor) and isinstance(y, Tensor) and x.dtype is not y.dtype:
        kinds = {x.dtype, y.dtype}
        if kinds <= dtypes.FLOATING or kinds <= dtypes.INTEGRAL:
            if x.ndim and not y.ndim:
                return x, cast(y, x.dtype)
            if y.ndim and not x.ndim:
                return cast(x, y.dtype), y
    return promoted(x, y)


def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Any:
    x, y = scale_like(input, other)
    if rounding_mode is None:
        return inexact(x) / inexact(y)
    require_choice("rounding_mode", rounding_mode, ("floor", "trunc"))
    if rounding_mode == "floor":
        return OPERATORS["floor_div"](x, y)
    return xp.trunc(x / y) if x.dtype in INEXACT else elementwise.divide(x, y)


def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """The upper bound wins, and a tie's gradient goes to `input`."""
    if min is None and max is None:
        raise ValueError("min and max are both None; expected at least one")
    for name, passes, bound, outward in (("min", xp.less, min, -1), ("max", xp.greater, max, 1)):
        if bound is not None and elementwise.can_bind(name, bound, input.dtype, outward):
            input, limit = promoted(input, bound)
            input = xp.where(passes(input, limit), limit, input)
    return input


def clip_by_value(x: Any, clip_value_min: Any = None, clip_value_max: Any = None) -> Any:
    if isinstance(x, list | tuple):
        return type(x)(clip_by_value(part, clip_value_min, clip_value_max) for part in x)
    if clip_value_min is None and clip_value_max is None:
        raise ValueError("clip_value_min and clip_value_max are both None; expected at least one")
    y = x
    for nearer, bound, outward in (
        (xp.maximum, clip_value_min, -1),
        (xp.minimum, clip_value_max, 1),
    ):
        if bound is not None and elementwise.can_bind("a bound", bound, y.dtype, outward):
            y = nearer(*promoted(y, bound))
    return cast(y, x.dtype)


def extreme(largest: bool) -> Callable[..., tuple[Tensor, Tensor]]:
    """Release 2's `max` or `min`."""

    def function(
        input: Tensor,
        axis: int | None = None,
        keepdims: bool = False,
        *,
        initial: Operand | None = None,
        where: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        x = _counted(input, largest, initial, where)
        if axis is None:
            value = (xp.max if largest else xp.min)(x)
            return value, xp.zeros((), int64, device=x.device)
        index, value = (reductions.max_ if largest else reductions.min_)(x, axis, keepdims)
        return value, cast(index, int64)

    return function


def _counted(x: Tensor, largest: bool, initial: Any, where: Any) -> Tensor:
    if where is not None and where is not True:
        if initial is None:
            raise ValueError("where is given without initial; expected both")
        x = xp.where(where, x, initial)
    return x if initial is None else (xp.maximum if largest else xp.minimum)(*promoted(x, initial))


def extreme_value(largest: bool) -> Callable[..., Tensor]:
    def function(
        input: Tensor,
        axis: Ints | None = None,
        keepdims: bool = False,
        *,
        initial: Operand | None = None,
        where: Any = None,
    ) -> Tensor:
        """The extreme over `axis`, or over every axis."""
        x = _counted(input, largest, initial, where)
        return (xp.max if largest else xp.min)(x, axes_of(axis, x), keepdims=keepdims)

    return function


@later()
def sum_(
    input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The sum, with integers widened to int64."""
    x = input if dtype is None else cast(input, dtype)
    return xp.sum(x, axes_of(dim, x), dtype=dtype, keepdims=keepdim)


@later()
def mean(
    x: Tensor, axis: Ints | None = None, keep_dims: bool = False, *, dtype: DType | None = None
) -> Any:
    """The mean, truncated for integers."""
    return OPERATORS["mean"](x if dtype is None else cast(x, dtype), axis, keep_dims)


def prod(
    input: Tensor, axis: Ints | None = None, keep_dims: bool = False, dtype: DType | None = None
) -> Any:
    return OPERATORS["prod"](widened_integers(input, dtype), axis, keep_dims)


def _spread(measure: Callable[..., Tensor], with_mean: bool) -> Callable[..., Any]:
    def function(
        input: Tensor, axis: Ints | None = None, ddof: Any = 0, keepdims: bool = False
    ) -> Any:
        x = inexact(input)
        found = measure(x, axes_of(axis, x), ddof=int(ddof), keepdims=keepdims)
        return (found, mean(x, axis, keepdims)) if with_mean else found

    return function


@later()
def clip_by_norm(
    x: Any, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Any:
    """Scale all the tensors alike, so that their joint norm is at most `max_norm`."""
    parts = [x] if isinstance(x, Tensor) else list(x)
    norms = [linalg.vector_norm(wide(part), ord=norm_type) for part in parts]
    total = linalg.vector_norm(xp.stack(norms), ord=norm_type)
    if error_if_nonfinite and not xp.isfinite(total):
        raise RuntimeError("the norm is not finite, and error_if_nonfinite is True")
    factor = xp.where(total + 1e-6 > max_norm, max_norm / (total + 1e-6), 1)
    clipped = tuple(cast(part * factor, part.dtype) for part in parts)
    return clipped[0] if isinstance(x, Tensor) else clipped


@later()
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The k-th smallest along `dim`, counted from 1, and its int64 index."""
    if not 0 < k <= input.shape[dim]:
        raise ValueError(f"k is {k}; expected 1 to {input.shape[dim]}")
    index = xp.moveaxis(xp.moveaxis(xp.argsort(input, dim), dim, 0)[k - 1 : k], 0, dim)
    value = xp.take_along_axis(input, index, dim)
    return (value, index) if keepdim else (xp.squeeze(value, dim), xp.squeeze(index, dim))


@later()
def median(input: Tensor, axis: int = -1, keepdims: bool = False) -> tuple[Tensor, Tensor]:
    """The lower median along `axis`, and its int64 index."""
    return kthvalue(input, (input.shape[axis] + 1) // 2, axis, keepdims)


def norm(
    A: Tensor,  # noqa: N803
    ord: Any = None,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    axis: Any = tuple(dim) if isinstance(dim, list) else dim
    return linalg.norm(A if dtype is None else cast(A, dtype), ord, axis, keepdim)


@later()
def svd(input: Tensor, full_matrices: bool = False, compute_uv: bool = True) -> Any:
    """(s, u, v), for which input = u · diag(s) · vᴴ."""
    if not compute_uv:
        return linalg.svdvals(input)
    u, s, vh = linalg.svd(input, full_matrices)
    return s, u, xp.conj(vh.mT)


@later()
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """The cross product along `dim`, or along the first axis of extent 3."""
    axis = input.shape.index(3) if dim is None and 3 in input.shape else dim
    return linalg.cross(input, other, axis=-1 if axis is None else axis)


@later()
def einsum(equation: str, *operands: Any) -> Tensor:
    """The sum of products that `equation` describes."""
    listed = len(operands) == 1 and isinstance(operands[0], list | tuple)
    return xp.einsum(equation, *(operands[0] if listed else operands))


def _plus(product: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def function(input: Tensor, mat1: Tensor, mat2: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
        """beta · input + alpha · the product. With beta 0, `input` is not read."""
        scaled = product(mat1, mat2) * alpha
        return scaled if not isinstance(beta, Tensor) and not beta else input * beta + scaled

    return function


def _on_floats(compute: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(input: Tensor) -> Tensor:
        x = inexact(input)
        return cast(compute(wide(x)), x.dtype)

    return function


def _on_pairs(compute: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda input, other: compute(*promoted(input, other))


def _logit(input: Tensor, eps: float | None = None) -> Tensor:
    x = wide(input) if eps is None else xp.clip(wide(input), eps, 1 - eps)
    return cast(xp.log(x / (1 - x)), input.dtype)


_complex = partial(bind, prims.make_complex)
_LN2 = math.log(2)

add_later(
    **{name: _on_floats(partial(bind, getattr(prims, name))) for name in ("erfinv", "lgamma")},
    **{f"arc{name[1:]}": OPERATORS[name] for name in ("acos", "acosh", "asin", "asinh", "atan")},
    **{name: _on_pairs(getattr(xp, name)) for name in ("copysign", "hypot", "logaddexp", "kron")},
    **{name: getattr(xp, name) for name in ("conj", "real", "imag", "diff", "signbit", "trace")},
    **{name: getattr(linalg, name) for name in ("cholesky", "det", "matrix_power", "pinv", "qr")},
    addbmm=_plus(lambda a, b: xp.sum(a @ b, 0)),
    addcdiv=lambda input, tensor1, tensor2, value=1: input + tensor1 / tensor2 * value,
    addcmul=lambda input, tensor1, tensor2, value=1: input + tensor1 * tensor2 * value,
    addmm=_plus(xp.matmul),
    addmv=_plus(xp.matmul),
    addr=_plus(xp.outer),
    allclose=lambda input, other, rtol=1e-05, atol=1e-08, equal_nan=False: bool(
        xp.all(xp.isclose(input, other, rtol, atol, equal_nan))
    ),
    amax=extreme_value(True),
    amin=extreme_value(False),
    angle=lambda input: xp.atan2(xp.imag(input), xp.real(input)),
    arctan2=OPERATORS["atan2"],
    arctanh=OPERATORS["atanh"],
    argsort=lambda input, axis=-1, descending=False: cast(
        xp.argsort(input, axis, descending=descending), int32
    ),
    baddbmm=_plus(xp.matmul),
    bitwise_left_shift=_on_pairs(xp.bitwise_left_shift),
    bitwise_not=xp.bitwise_invert,
    bitwise_right_shift=_on_pairs(xp.bitwise_right_shift),
    cdist=lambda x1, x2, p=2.0: linalg.vector_norm(
        x1[..., None, :] - x2[..., None, :, :], axis=-1, ord=p
    ),
    complex=lambda real, imag: _complex(real, imag),
    deg2rad=_on_floats(lambda x: x * (math.pi / 180)),
    digamma=_on_floats(partial(bind, prims.digamma)),
    divide=div,
    eq=OPERATORS["equal"],
    exp2=_on_floats(lambda x: 2.0**x),
    fmod=_on_pairs(elementwise.truncate_mod),
    frac=_on_floats(lambda x: x - xp.trunc(x)),
    inner=lambda input, other: xp.tensordot(input, other, ((-1,), (-1,))),
    inverse=linalg.inv,
    isneginf=lambda input: input == -math.inf,
    isposinf=lambda input: input == math.inf,
    logaddexp2=_on_pairs(lambda x, y: xp.logaddexp(x * _LN2, y * _LN2) / _LN2),
    logdet=lambda input: xp.log((found := linalg.slogdet(input))[0]) + found[1],
    logit=_logit,
    mm=OPERATORS["matmul"],
    multiply=lambda input, other: xp.multiply(*scale_like(input, other)),
    mv=OPERATORS["matmul"],
    nan_to_num=lambda input, nan=None, posinf=None, neginf=None: xp.nan_to_num(
        input, nan=nan or 0.0, posinf=posinf, neginf=neginf
    ),
    nansum=lambda input, axis=None, keepdims=False, *, dtype=None: sum_(
        xp.where(input != input, xp.zeros_like(input), input), axis, keepdims, dtype=dtype
    ),
    negative=OPERATORS["neg"],
    outer=OPERATORS["ger"],
    polar=lambda abs, angle: _complex(abs * xp.cos(angle), abs * xp.sin(angle)),
    rad2deg=_on_floats(lambda x: x * (180 / math.pi)),
    remainder=OPERATORS["floor_mod"],
    round=lambda input, *, decimals=0: xp.round(input, decimals),
    sinc=_on_floats(
        lambda x: xp.where(x == 0, 1, xp.sin(y := xp.where(x == 0, 1, x) * math.pi) / y)
    ),
    slogdet=lambda input: tuple(linalg.slogdet(input)),
    std=_spread(xp.std, False),
    std_mean=_spread(xp.std, True),
    subtract=lambda input, other, *, alpha=1: OPERATORS["sub"](input, other * alpha),
    tensordot=OPERATORS["tensor_dot"],
    true_divide=lambda input, other: div(input, other),
    var=_spread(xp.var, False),
    var_mean=_spread(xp.var, True),
    view_as_real=lambda input: xp.stack([xp.real(input), xp.imag(input)], -1),
)
