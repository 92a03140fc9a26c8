"""Activations, rotary embedding and the softmax loss."""

import opwire.array_api as xp
from opwire import nn
from opwire.array_api.arguments import require_choice, wrap_axis
from opwire.array_api.catalog import api
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims.core import require_broadcasts_to
from opwire.torch_npu.operands import of_kind, only_defaults, shaped, wide_as, zero_or_one

__all__ = [
    "fast_gelu",
    "npu_fast_gelu",
    "npu_geglu",
    "npu_mish",
    "npu_rotary_mul",
    "npu_silu",
    "npu_softmax_cross_entropy_with_logits",
    "npu_swiglu",
]


@api("torch_npu")
def fast_gelu(self: Tensor) -> Tensor:
    """x · sigmoid(1.702 · x)."""
    self = of_kind("self", self)
    x = wide(self)
    return cast(x * nn.sigmoid(x * 1.702), self.dtype)


@api("torch_npu")
def npu_fast_gelu(self: Tensor) -> Tensor:
    """Another name for `fast_gelu`."""
    return fast_gelu(self)


@api("torch_npu")
def npu_silu(self: Tensor) -> Tensor:
    """x · sigmoid(x)."""
    return nn.silu(of_kind("self", self))


@api("torch_npu")
def npu_mish(self: Tensor) -> Tensor:
    """x · tanh(softplus(x))."""
    return nn.mish(of_kind("self", self))


def _halves(self: Tensor, dim: int) -> list[Tensor]:
    axis = wrap_axis(dim, self.shape, name="dim")
    if self.shape[axis] % 2:
        raise ValueError(f"self has shape {self.shape}; expected an even length along dim {dim}")
    return xp.split(wide(self), 2, axis)


@api("torch_npu")
def npu_swiglu(self: Tensor, dim: int = -1) -> Tensor:
    """silu(a) · b, where a and b are the halves of `self` along `dim`."""
    self = of_kind("self", self)
    gate, value = _halves(self, dim)
    return cast(nn.silu(gate) * value, self.dtype)


@api("torch_npu")
def npu_geglu(
    self: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False
) -> tuple[Tensor, Tensor]:
    """a · gelu(b), and gelu(b), where a and b are the halves of `self` along `dim`.

    `approximate` is 0 for the exact gelu and 1 for its tanh form. `activate_left` swaps the halves.
    """
    self = of_kind("self", self)
    value, gate = _halves(self, dim)[:: -1 if activate_left else 1]
    activated = nn.gelu(gate, "tanh" if zero_or_one("approximate", approximate) else "none")
    return cast(value * activated, self.dtype), cast(activated, self.dtype)


@api("torch_npu")
@only_defaults(rotate=None)
def npu_rotary_mul(self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    """Rotate pairs of features, with cosines `r1` and sines `r2`.

    A pair is half the last axis apart, or side by side if `rotary_mode` is "interleave".
    """
    require_choice("rotary_mode", rotary_mode, ("half", "interleave"))
    self = of_kind("self", self)
    if not self.ndim or self.shape[-1] % 2:
        raise ValueError(f"self has shape {self.shape}; expected a last axis of even length")
    x, length = wide(self), self.shape[-1]
    cosines, sines = of_kind("r1", r1, beside=x), of_kind("r2", r2, beside=x)
    for name, factor in (("r1", cosines), ("r2", sines)):
        if factor.shape[-1:] != (length,):
            raise ValueError(f"{name} has shape {factor.shape}; expected a last axis of {length}")
        require_broadcasts_to(name, factor.layout.spec, x.shape)
    axis, pairs = (-2, (2, length // 2)) if rotary_mode == "half" else (-1, (length // 2, 2))
    # The sign goes on the sines, which are the smaller tensor, and the swap is a view.
    first, second = xp.unstack(cast(sines, x.dtype).reshape(*sines.shape[:-1], *pairs), axis)
    turned = xp.flip(x.reshape(*x.shape[:-1], *pairs), axis) * xp.stack([-first, second], axis)
    return cast(x * cast(cosines, x.dtype) + turned.reshape(x.shape), self.dtype)


@api("torch_npu")
def npu_softmax_cross_entropy_with_logits(features: Tensor, labels: Tensor) -> Tensor:
    """-Σ labels · log_softmax(features), for each row of two (B, C) tensors."""
    features = shaped("features", features, "B", "C")
    labels = wide_as(features, "labels", labels, *features.shape)
    return cast(-xp.sum(labels * nn.log_softmax(wide(features)), -1), features.dtype)
