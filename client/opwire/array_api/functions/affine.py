"""Matrix products with a bias or scales, which in 16 bits round only once."""

from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, scalar
from opwire.array_api.tensor import Scalar, Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_broadcasts_to, require_same_dtype


def wide_product(x1: Tensor, x2: Tensor) -> Tensor:
    """The product of two stacks of matrices. That of 16-bit floats is left in float32."""
    if x1.dtype in dtypes.HALF:
        return bind(prims.biased_matmul, x1, x2, scalar(0, dtypes.float32))
    return bind(prims.matmul, x1, x2)


def product_plus(
    x1: Tensor, x2: Tensor, addend: Tensor, *, alpha: Scalar = 1, beta: Scalar = 1
) -> Tensor:
    """alpha · x1 @ x2 + beta · addend, for stacks of matrices and an addend of the same dtype."""
    dtype = x1.layout.dtype
    if addend.layout.dtype is not dtype:
        require_same_dtype(x1=x1.layout.spec, addend=addend.layout.spec)
    if dtype in dtypes.HALF and alpha == 1 and beta == 1 and addend.shape == x2.shape[-1:]:
        return bind(prims.biased_matmul, x1, x2, addend)
    return scaled_sum(wide_product(x1, x2), addend, alpha=alpha, beta=beta)


def scaled_sum(product: Tensor, addend: Tensor, *, alpha: Scalar = 1, beta: Scalar = 1) -> Tensor:
    """alpha · product + beta · addend in the addend's dtype, given a `wide_product`."""
    wide = product.layout.dtype
    if addend.shape != product.shape[-1:]:
        require_broadcasts_to("addend", addend.layout.spec, product.shape)
    if alpha != 1:
        product = bind(prims.multiply, product, scalar(alpha, wide))
    if beta != 0:  # or not even the addend's NaNs count
        term = cast(addend, wide)
        term = term if beta == 1 else bind(prims.multiply, term, scalar(beta, wide))
        product = bind(prims.add, product, term)
    return cast(product, addend.layout.dtype)
