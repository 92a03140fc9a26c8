"""Activations, plain and gated."""

import math

import opwire.array_api as xp
from opwire import nn, prims
from opwire.array_api.arguments import real, require_choice, wrap_axis
from opwire.array_api.dispatch import writing
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.torch_npu.gradients import times_slope
from opwire.torch_npu.operands import indices_of, of_kind, shaped, target, wide_as, zero_or_one
from opwire.torch_npu.signatures import operator

__all__ = [
    "fast_gelu",
    "npu_clipped_swiglu",
    "npu_fast_gelu",
    "npu_geglu",
    "npu_gelu",
    "npu_gelu_backward",
    "npu_gelu_mul",
    "npu_mish",
    "npu_silu",
    "npu_silu_",
    "npu_swiglu",
    "npu_swiglu_backward",
]


@operator()
def fast_gelu(self: Tensor) -> Tensor:
    """x · sigmoid(1.702 · x)."""
    self = of_kind("self", self)
    x = wide(self)
    return cast(x * nn.sigmoid(x * 1.702), self.dtype)


@operator()
def npu_fast_gelu(self: Tensor) -> Tensor:
    """Another name for `fast_gelu`."""
    return fast_gelu(self)


@operator()
def npu_silu(self: Tensor) -> Tensor:
    """x · sigmoid(x)."""
    return nn.silu(of_kind("self", self))


@operator()
def npu_mish(self: Tensor) -> Tensor:
    """x · tanh(softplus(x))."""
    return nn.mish(of_kind("self", self))


def _even_axis(name: str, x: Tensor, dim: int) -> int:
    axis = wrap_axis(dim, x.shape, name="dim")
    if x.shape[axis] % 2:
        raise ValueError(f"{name} has shape {x.shape}; expected an even length along dim {dim}")
    return axis


def halves(name: str, x: Tensor, dim: int = -1) -> list[Tensor]:
    # Each is widened on its own, so that the cast fuses with what follows.
    return [wide(half) for half in xp.split(x, 2, _even_axis(name, x, dim))]


@operator()
def npu_swiglu(self: Tensor, dim: int = -1) -> Tensor:
    """silu(a) · b, where a and b are the halves of `self` along `dim`."""
    self = of_kind("self", self)
    gate, value = halves("self", self, dim)
    return cast(nn.silu(gate) * value, self.dtype)


@operator()
def npu_geglu(
    self: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False
) -> tuple[Tensor, Tensor]:
    """a · gelu(b), and gelu(b), where a and b are the halves of `self` along `dim`.

    `approximate` is 0 for the exact gelu and 1 for its tanh form. `activate_left` swaps the halves.
    """
    self = of_kind("self", self)
    value, gate = halves("self", self, dim)[:: -1 if activate_left else 1]
    activated = nn.gelu(gate, "tanh" if zero_or_one("approximate", approximate) else "none")
    return cast(value * activated, self.dtype), cast(activated, self.dtype)


@operator(writes="self")
def npu_silu_(self: Tensor) -> Tensor:
    """`npu_silu`, in place."""
    with writing(target("self", self)):
        return self.fill(npu_silu(self))


@operator()
def npu_gelu(self: Tensor, *, approximate: str = "none") -> Tensor:
    """GELU, exact or in its "tanh" form."""
    return nn.gelu(of_kind("self", self), approximate)  # type: ignore[arg-type]


@operator()
def npu_gelu_backward(grad_output: Tensor, self: Tensor, *, approximate: str = "none") -> Tensor:
    """The gradient of `npu_gelu`."""
    require_choice("approximate", approximate, ("none", "tanh"))
    x, gelu = of_kind("self", self), prims.gelu_tanh if approximate == "tanh" else prims.gelu
    return cast(times_slope(gelu, wide_as(x, "grad_output", grad_output, *x.shape), x), x.dtype)


@operator()
def npu_swiglu_backward(grad_output: Tensor, self: Tensor, dim: int = -1) -> Tensor:
    """The gradient of `npu_swiglu`."""
    x = of_kind("self", self)
    axis = _even_axis("self", x, dim)
    parts = xp.split(x, 2, axis)
    parts.append(shaped("grad_output", grad_output, *parts[0].shape, beside=x))
    # Both halves come from one expression, which is one pass and leaves nothing to concatenate.
    both = (*x.shape[:axis], 2, *parts[0].shape[axis:])
    is_gate = (xp.arange(2, device=x.device) == 0).reshape(2, *[1] * (x.ndim - axis))
    gate, value, grad = (
        cast(xp.broadcast_to(xp.expand_dims(part, axis), both), dtypes.accumulator(x.dtype))
        for part in parts
    )
    share = nn.sigmoid(gate)
    slope = xp.where(is_gate, (gate * (1 - share) + 1) * value, gate) * share
    return cast(slope * grad, x.dtype).reshape(x.shape)


@operator()
def npu_gelu_mul(input: Tensor, *, approximate: str = "none") -> Tensor:
    """gelu(a) · b, where a and b are the halves of the last axis."""
    x = of_kind("input", input)
    gate, value = halves("input", x)
    return cast(nn.gelu(gate, approximate) * value, x.dtype)  # type: ignore[arg-type]


def swiglu(name: str, x: Tensor, activate_left: bool) -> Tensor:
    """One half of the last axis times the SiLU of the other, unrounded."""
    gate, value = halves(name, x)[:: 1 if activate_left else -1]
    return nn.silu(gate) * value


def clipped_swiglu(
    x: Tensor, dim: int, interleaved: bool, alpha: float, limit: float, bias: float
) -> Tensor:
    if interleaved:
        before = (slice(None),) * _even_axis("x", x, dim)
        gate, value = (wide(x[(*before, slice(start, None, 2))]) for start in (0, 1))
    else:
        gate, value = halves("x", x, dim)
    gate = xp.minimum(gate, limit)
    return gate * nn.sigmoid(gate * alpha) * (xp.clip(value, -limit, limit) + bias)


@operator()
def npu_clipped_swiglu(
    x: Tensor,
    *,
    group_index: Tensor | None = None,
    dim: int = -1,
    alpha: float = 1.702,
    limit: float = 7.0,
    bias: float = 1.0,
    interleaved: bool = True,
) -> Tensor:
    """a · sigmoid(alpha · a) · (b + bias), with a at most `limit` and b within ±`limit`.

    a and b alternate along `dim`, or are its halves. `group_index` has the sizes of groups of rows,
    and rows after the last group give zeros.
    """
    x = of_kind("x", x)
    y = clipped_swiglu(
        x, dim, interleaved, real("alpha", alpha), real("limit", limit), real("bias", bias)
    )
    if group_index is not None:
        leading = x.shape[: dim % x.ndim]
        rows = xp.arange(math.prod(leading), device=x.device).reshape(
            *leading, *[1] * (x.ndim - len(leading))
        )
        y = xp.where(rows < xp.sum(indices_of("group_index", group_index, "G", beside=x)), y, 0)
    return cast(y, x.dtype)
