"""The operators as single calls. They check what the two-phase forms do, and raise."""

from collections.abc import Sequence
from itertools import starmap

from opwire.aclnn.descriptors import Number, int_array_value, scalar_value
from opwire.aclnn.ops.products import added_outer
from opwire.aclnn.ops.windows import columns
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import copy_into, writing
from opwire.array_api.promotion import cast, tensor
from opwire.array_api.tensor import Tensor, TensorLike

__all__ = ["addr", "addr_", "im2col"]


def _factor(name: str, value: float | None) -> Number | None:
    return None if value is None else scalar_value(name, value)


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
    given = {"kernelSize": kernel_size, "dilation": dilation, "padding": padding, "stride": stride}
    return columns(tensor(self), *starmap(int_array_value, given.items()))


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
    base, first, second = (tensor(x, self, vec1, vec2) for x in (self, vec1, vec2))
    return added_outer(base, first, second, _factor("beta", beta), _factor("alpha", alpha))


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
    factors = _factor("beta", beta), _factor("alpha", alpha)
    with writing(self):
        result = added_outer(self, first, second, *factors, in_place=True)
        copy_into([self], [cast(result, self.dtype)])
    return self
