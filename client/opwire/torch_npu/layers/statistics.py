"""The sums behind a batch norm across ranks, and the gradient of `renorm`."""

import opwire.array_api as xp
from opwire import linalg
from opwire.array_api.arguments import real, wrap_axis
from opwire.array_api.dispatch import copy_into, writing
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.torch_npu.gradients import pulled_back
from opwire.torch_npu.operands import of_kind, shaped, target, wide_as
from opwire.torch_npu.signatures import operator

__all__ = ["batch_norm_gather_stats_update", "batch_norm_reduce", "npu_renorm_backward"]

# PyTorch's `renorm` adds this to each norm.
_RENORM_EPSILON = 1e-7


def _of_two_axes_or_more(name: str, value: Tensor) -> Tensor:
    x = of_kind(name, value)
    if x.ndim < 2:
        raise ValueError(f"{name} has shape {x.shape}; expected 2 axes or more")
    return x


@operator()
def batch_norm_reduce(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Each channel's sum and sum of squares, in float32 or wider. `eps` plays no part in them."""
    x = wide(_of_two_axes_or_more("input", input))
    others = (0, *range(2, x.ndim))
    return xp.sum(x, others), xp.sum(xp.square(x), others)


@operator(writes="running_mean running_var")
def batch_norm_gather_stats_update(
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """The mean and the inverse deviation over all ranks. It updates the running statistics.

    Despite their names, `mean` and `invstd` hold `batch_norm_reduce`'s results, a row for each
    rank. As on Ascend, the running variance follows the biased one.
    """
    sums = shaped("mean", mean, "ranks", _of_two_axes_or_more("input", input).shape[1])
    squares = wide_as(sums, "invstd", invstd, *sums.shape)
    counts = shaped("counts", counts, len(sums), kinds=dtypes.REAL, beside=sums)
    total, rate = xp.sum(cast(counts, squares.dtype)), real("momentum", momentum)
    average = xp.sum(wide(sums), 0) / total
    variance = xp.sum(squares, 0) / total - xp.square(average)
    inverse = xp.rsqrt(variance + real("eps", eps))
    given = ("running_mean", running_mean, average), ("running_var", running_var, variance)
    kept = [(shaped(n, target(n, old), len(new)), new) for n, old, new in given if old is not None]
    if kept:
        with writing(kept[0][0]):
            moved = [cast(wide(old) * (1 - rate) + new * rate, old.dtype) for old, new in kept]
            copy_into([old for old, _ in kept], moved)
    return cast(average, sums.dtype), cast(inverse, sums.dtype)


@operator()
def npu_renorm_backward(grad: Tensor, self: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """The gradient of `renorm`, which scales down each slice whose `p`-norm exceeds `maxnorm`."""
    x, p, limit = _of_two_axes_or_more("self", self), real("p", p), real("maxnorm", maxnorm)
    if p <= 0 or limit < 0:
        raise ValueError(f"p is {p} and maxnorm is {limit}; expected p > 0 and maxnorm >= 0")
    axis = wrap_axis(dim, x.shape, name="dim")
    others = tuple(other for other in range(x.ndim) if other != axis)

    def renorm(x: Tensor) -> Tensor:
        norms = linalg.vector_norm(x, axis=others, keepdims=True, ord=p)
        return x * xp.where(norms > limit, limit / (norms + _RENORM_EPSILON), 1)

    return cast(pulled_back(renorm, "grad", grad, wide(x))[0], x.dtype)
