"""The operators as single calls. They check what the two-phase forms do, and raise."""

from collections.abc import Sequence

from opwire.aclnn.plans import plan_addr, plan_im2col
from opwire.array_api.catalog import api
from opwire.array_api.promotion import tensor
from opwire.array_api.tensor import Tensor, TensorLike

__all__ = ["addr", "addr_", "im2col"]


@api("aclnn")
def im2col(
    self: TensorLike,
    kernel_size: Sequence[int],
    dilation: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    stride: Sequence[int] = (1, 1),
) -> Tensor:
    """The windows of an (N, C, H, W) image as the columns of an (N, C·kh·kw, Ho·Wo) tensor.

    `self` is float32, float16 or bfloat16, and may lack N. The rest are (height, width) pairs.
    """
    x = tensor(self)
    plan = plan_im2col(x.layout.spec, kernel_size, dilation, padding, stride)
    return plan.compute(x).reshape(plan.shape)


@api("aclnn")
def addr(
    self: TensorLike,
    vec1: TensorLike,
    vec2: TensorLike,
    beta: float | None = 1,
    alpha: float | None = 1,
) -> Tensor:
    """beta·self + alpha·outer(vec1, vec2), in the dtype that PyTorch promotes the tensors to.

    `self` broadcasts to (n, m). If beta is 0, its values are ignored, NaN included.
    """
    base, first, second = inputs = [tensor(x, self, vec1, vec2) for x in (self, vec1, vec2)]
    plan = plan_addr(base.layout.spec, first.layout.spec, second.layout.spec, beta, alpha)
    return plan.compute(*inputs)


@api("aclnn")
def addr_(
    self: Tensor,
    vec1: TensorLike,
    vec2: TensorLike,
    beta: float | None = 1,
    alpha: float | None = 1,
) -> Tensor:
    """`addr`, written into `self`, which is (n, m) and keeps its dtype. Returns `self`."""
    if not isinstance(self, Tensor):
        raise TypeError(f"self is a {type(self).__name__}; expected an opwire.Tensor to write to")
    first, second = tensor(vec1, self), tensor(vec2, self)
    specs = self.layout.spec, first.layout.spec, second.layout.spec
    plan_addr(*specs, beta, alpha, in_place=True).write(self, self, first, second)
    return self
