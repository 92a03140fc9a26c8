"""Assignment and the in-place operators."""

from collections.abc import Callable

from opwire import prims
from opwire.array_api.catalog import BAD_ARGUMENT, name_error
from opwire.array_api.conversion import asarray
from opwire.array_api.dispatch import bind, copy_into, writing
from opwire.array_api.promotion import DEFAULT_DTYPES, cast, scalar, tensor
from opwire.array_api.tensor import Tensor, TensorLike, tensor_method
from opwire.array_api.tracing import innermost
from opwire.array_api.views import broadcast_to, reshape
from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.layout import Shape

_KINDS = (dtypes.BOOLEAN, dtypes.INTEGRAL, dtypes.FLOATING, dtypes.COMPLEX)


def _kind(dtype: DType) -> int:
    return next(rank for rank, kind in enumerate(_KINDS) if dtype in kind)


def fitted(value: TensorLike, target: Tensor, shape: Shape) -> Tensor:
    """`value` as a tensor of `shape` with the dtype of `target`, ready to be written."""
    if type(value) in DEFAULT_DTYPES:
        return broadcast_to(scalar(value, target.dtype), shape)  # type: ignore[arg-type]
    if isinstance(value, list | tuple):
        value = asarray(value, target.dtype, device=target.device)
    source = tensor(value, target)
    if source.dtype in dtypes.COMPLEX and target.dtype in dtypes.REAL:
        raise TypeError(f"value is {source.dtype} and the target {target.dtype}; pass value.real")
    extra = source.ndim - len(shape)
    if extra > 0 and set(source.shape[:extra]) == {1}:
        source = reshape(source, source.shape[extra:])
    return broadcast_to(cast(source, target.dtype), shape)


def assign(target: Tensor, value: TensorLike) -> None:
    source = fitted(value, target, target.shape)
    # `x[i] += y` ends by assigning x[i] to itself.
    lies_alike = source.layout is target.layout and source.offset == target.offset
    if source.buffer is not target.buffer or not lies_alike:
        copy_into([target], [source])


@tensor_method("_update")
def update(target: Tensor, function: Callable[..., Tensor], other: TensorLike) -> Tensor:
    """Write `function(target, other)` into `target`."""
    # A gradient may keep an operand that it does not trace, and would find the target changed.
    kept = (
        isinstance(other, Tensor)
        and other.buffer.traced is not None
        and innermost([target]) is not innermost([target, other])
    )
    with writing(target):
        result = function(bind(prims.copy, target) if kept else target, other)
        try:
            if result.dtype is not target.dtype and _kind(result.dtype) > _kind(target.dtype):
                raise TypeError(f"the result is {result.dtype}, which {target.dtype} cannot hold")
            if result.shape != target.shape:
                raise ValueError(f"the result has shape {result.shape}; expected {target.shape}")
            copy_into([target], [cast(result, target.dtype)])
        except BAD_ARGUMENT as error:
            name_error(error, f"opwire.{function.__name__} in place")
            raise
    return target
