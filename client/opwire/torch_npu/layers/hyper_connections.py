"""What reads a hyper-connection's parallel streams before a layer, and its gradient."""

import opwire.array_api as xp
from opwire import nn
from opwire.array_api.arguments import real
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims.core import require_rank
from opwire.torch_npu.layers.mixing import mixed_streams
from opwire.torch_npu.operands import as_rows, nothing, of_kind, wide_as, zero_or_one
from opwire.torch_npu.signatures import operator

__all__ = ["npu_mhc_pre", "npu_mhc_pre_backward"]

# Veltkamp's factor, which leaves a float32 the 11 bits of Ascend's format HF32.
_TO_HF32 = 2.0**13 + 1


class _Streams:
    """The operands that both directions have, widened, with a row for each token."""

    def __init__(self, x: Tensor, phi: Tensor, alpha: Tensor, gamma: Tensor | None) -> None:
        x = of_kind("x", x)
        require_rank("x", x.layout.spec, 3, 4)
        self.dtype, self.leading, (self.count, self.width) = x.dtype, x.shape[:-2], x.shape[-2:]
        self.x = wide(x)
        self.rows = as_rows(self.x.reshape(*self.leading, self.count * self.width))
        alpha = wide_as(x, "alpha", alpha, "n")
        if alpha.size not in (2, 3):
            raise ValueError(f"alpha has shape {alpha.shape}; expected (2,) or (3,)")
        # How many of the mixing weights are for the layer's input, its output and the residual.
        self.sizes = (self.count, self.count, self.count**2)[: alpha.size]
        self.alphas = xp.concat([xp.broadcast_to(alpha[n], (k,)) for n, k in enumerate(self.sizes)])
        self.phi = wide_as(x, "phi", phi, self.alphas.size, self.rows.shape[1])
        self.gamma = (
            None if gamma is None else wide_as(x, "gamma", gamma, *x.shape[-2:]).reshape(-1)
        )

    def times_gamma(self, x: Tensor) -> Tensor:
        return x if self.gamma is None else x * self.gamma

    def by_tokens(self, name: str, value: Tensor, *shape: int) -> Tensor:
        checked = wide_as(self.x, name, value, *self.leading, *shape)
        return checked.reshape(len(self.rows), -1)


def _as_hf32(x: Tensor) -> Tensor:
    large = x * _TO_HF32
    return large - (large - x)


@operator()
def npu_mhc_pre(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    *,
    gamma: Tensor | None = None,
    norm_eps: float = 1e-06,
    hc_eps: float = 1e-06,
    out_flag: int = 0,
    inner_precise: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """A layer's input from (..., n, D) streams, and the weights for `npu_mhc_post`.

    alpha · (rms_norm(x) · phiᵀ) + bias has three parts. The sigmoid of the first, plus `hc_eps`,
    weights the streams. Twice the sigmoid of the second is h_post. The third is h_res, which is
    empty if `alpha` has two numbers. Then come 1 / the root, the product before it is normalised,
    and the streams' weights. `inner_precise` 1 rounds the product's operands to 11 bits.
    """
    zero_or_one("out_flag", out_flag)
    streams = _Streams(x, phi, alpha, gamma)
    n, leading, rows = streams.count, streams.leading, streams.rows
    left, right = streams.times_gamma(rows), streams.phi
    if zero_or_one("inner_precise", inner_precise):
        left, right = _as_hf32(left), _as_hf32(right)
    mixed = (left @ right.T).reshape(*leading, len(right))
    reciprocal = xp.rsqrt(xp.mean(rows * rows, -1) + real("norm_eps", norm_eps)).reshape(leading)
    scores = mixed * reciprocal[..., None] * streams.alphas + wide_as(
        rows, "bias", bias, len(right)
    )
    before = nn.sigmoid(scores[..., :n]) + real("hc_eps", hc_eps)
    residual = scores[..., 2 * n :]
    return (
        cast(mixed_streams(before[..., None, :], streams.x)[..., 0, :], streams.dtype),
        2 * nn.sigmoid(scores[..., n : 2 * n]),
        residual.reshape(*leading, n, n) if residual.shape[-1] else nothing(rows, rows.dtype),
        reciprocal,
        mixed,
        before,
    )


@operator()
def npu_mhc_pre_backward(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    grad_h_in: Tensor,
    grad_h_post: Tensor,
    grad_h_res: Tensor,
    inv_rms: Tensor,
    h_mix: Tensor,
    h_pre: Tensor,
    h_post: Tensor,
    gamma: Tensor | None = None,
    hc_eps: float = 1e-06,
    grad_x_post: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `npu_mhc_pre` in x, phi, alpha, bias and gamma.

    `grad_x_post` is added to the first. Without `gamma`, the last is zeros.
    """
    streams = _Streams(x, phi, alpha, gamma)
    n, rows, read = streams.count, streams.rows, streams.by_tokens
    x, of_input = rows.reshape(-1, n, streams.width), read("grad_h_in", grad_h_in, streams.width)
    before, after = read("h_pre", h_pre, n), read("h_post", h_post, n)
    reciprocal, gate = read("inv_rms", inv_rms), before - real("hc_eps", hc_eps)
    normalized = read("h_mix", h_mix, len(streams.phi)) * reciprocal
    parts = [
        xp.sum(x * of_input[:, None], -1) * gate * (1 - gate),
        read("grad_h_post", grad_h_post, n) * after * (1 - after / 2),
        *(read("grad_h_res", grad_h_res, n, n) for _ in streams.sizes[2:]),
    ]
    of_scores = xp.concat(parts, 1)
    of_mixed = of_scores * streams.alphas * reciprocal
    of_left = of_mixed @ streams.phi
    through_root = xp.sum(of_mixed * normalized, 1, keepdims=True) * reciprocal / rows.shape[1]
    of_x = (streams.times_gamma(of_left) - through_root * rows).reshape(x.shape)
    of_x = (of_x + before[..., None] * of_input[:, None]).reshape(streams.x.shape)
    if grad_x_post is not None:
        of_x = of_x + wide_as(of_x, "grad_x_post", grad_x_post, *of_x.shape)
    of_alphas = xp.sum(of_scores * normalized, 0)
    of_gamma = xp.zeros_like(rows[0]) if gamma is None else xp.sum(of_left * rows, 0)
    return (
        cast(of_x, streams.dtype),
        streams.times_gamma(of_mixed.T @ rows),
        xp.stack([xp.sum(of_alphas[n * i :][:size]) for i, size in enumerate(streams.sizes)]),
        xp.sum(of_scores, 0),
        of_gamma.reshape(n, streams.width),
    )
