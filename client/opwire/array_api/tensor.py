"""The `Tensor`. Its methods only forward to the functions of the namespace."""

import operator
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, Self, TypeAlias, Union

import numpy as np

# These import this module in turn, so they are only used once calls are being made.
import opwire.array_api as xp
from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, Shape
from opwire.runtime.awaiting import awaited
from opwire.runtime.buffers import Buffer, ReadOnlyBuffer
from opwire.runtime.context import Context
from opwire.runtime.current import current_context
from opwire.wire.pieces import Array

Scalar: TypeAlias = bool | int | float | complex
TensorLike: TypeAlias = Union["Tensor", Scalar, Array, np.generic, Sequence[Any]]
Axes: TypeAlias = int | Sequence[int] | None
_Binary: TypeAlias = Callable[["Tensor", TensorLike], "Tensor"]


def _operator(name: str, *, reflected: bool = False) -> _Binary:
    def method(self: "Tensor", other: TensorLike) -> Any:
        if not isinstance(other, _OPERAND_TYPES):
            return NotImplemented
        return getattr(xp, name)(other, self) if reflected else getattr(xp, name)(self, other)

    return method


def _operators(name: str) -> tuple[_Binary, _Binary, _Binary]:
    """The plain, reflected and in-place forms of an operator."""

    def in_place(self: "Tensor", other: TensorLike) -> Any:
        if not isinstance(other, _OPERAND_TYPES):
            return NotImplemented
        return xp.writes.update(self, getattr(xp, name), other)

    return _operator(name), _operator(name, reflected=True), in_place


def _method(name: str) -> Callable[..., "Tensor"]:
    def method(self: "Tensor", *args: Any, **kwargs: Any) -> Any:
        return getattr(xp, name)(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"`opwire.{name}` of this tensor."
    return method


def spread(values: tuple[Any, ...]) -> Any:
    """`f(2, 3)` and `f((2, 3))` mean the same."""
    return values[0] if len(values) == 1 else values


class Tensor:
    """An array in an engine's memory. Calls on it return at once; reading its values waits.

    Slices, reshapes and transposes are views that share memory, as NumPy's do.
    """

    __slots__ = ("__weakref__", "buffer", "layout", "offset")

    def __init__(self, buffer: Buffer, layout: Layout, offset: int) -> None:
        self.buffer = buffer
        self.layout = layout
        self.offset = offset

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def strides(self) -> Shape:
        """Counted in elements."""
        return self.layout.strides

    @property
    def ndim(self) -> int:
        return len(self.layout.shape)

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def itemsize(self) -> int:
        return self.layout.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    @property
    def device(self) -> Context:
        return self.buffer.context or current_context()

    @property
    def T(self) -> "Tensor":  # noqa: N802
        return self.transpose()

    @property
    def mT(self) -> "Tensor":  # noqa: N802
        return xp.matrix_transpose(self)

    @property
    def real(self) -> "Tensor":
        return read_only(xp.real(self)) if self.dtype in dtypes.COMPLEX else self

    @property
    def imag(self) -> "Tensor":
        return read_only(xp.imag(self))

    def numpy(self) -> Array:
        """Wait for the values and return a copy of them."""
        return xp.reading.to_numpy([self])[0]

    async def numpy_async(self) -> Array:
        """`numpy`, for an asyncio program."""
        return await awaited(self.device, self.numpy)

    async def item_async(self) -> Any:
        """`item`, for an asyncio program."""
        return await awaited(self.device, self.item)

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def item(self) -> Any:
        """The only element, as a Python number."""
        return xp.detached.marked(xp.reading.only_element(self), self)

    def __bool__(self) -> bool:
        return bool(xp.reading.only_element(self))

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(xp.detached.converted(xp.reading.only_element(self), self))

    def __complex__(self) -> complex:
        return complex(xp.detached.converted(xp.reading.only_element(self), self))

    def __index__(self) -> int:
        if self.ndim or self.dtype not in dtypes.INTEGRAL:
            raise TypeError(
                f"a {self.dtype} tensor of shape {self.shape} is not an integer; "
                "expected an integer dtype and shape ()"
            )
        return operator.index(self.item())

    def __repr__(self) -> str:
        return xp.printing.describe(self)

    def __format__(self, spec: str) -> str:
        return format(xp.reading.only_element(self), spec) if spec else str(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a tensor's values can only be read by copying them")
        return np.asarray(self.numpy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return xp.numpy_interop.call_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        return xp.numpy_interop.call_on_host(function, args, kwargs)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        import opwire  # noqa: PLC0415

        if api_version not in (None, "2021.12", "2022.12", "2023.12", "2024.12", "2025.12"):
            raise ValueError(f"api_version is {api_version!r}; expected 2021.12 to 2025.12")
        return opwire

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return xp.dlpack.export(
            self, stream=stream, max_version=max_version, dl_device=dl_device, copy=copy
        )

    def __dlpack_device__(self) -> tuple[int, int]:
        return xp.dlpack.HOST_DEVICE

    def __reduce__(self) -> tuple[Any, ...]:
        return xp.asarray, (self.numpy(),)

    def __copy__(self) -> "Tensor":
        return self.copy()

    def __deepcopy__(self, _: object) -> "Tensor":
        return self.copy()

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a tensor of shape () has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return xp.views.rows(self)

    def __contains__(self, value: TensorLike) -> bool:
        return bool(xp.any(self == value))

    def __getitem__(self, key: Any) -> "Tensor":
        return xp.indexing.getitem(self, key)

    def __setitem__(self, key: Any, value: TensorLike) -> None:
        xp.indexing.setitem(self, key, value)

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __lt__ = _operator("less")
    __le__ = _operator("less_equal")
    __gt__ = _operator("greater")
    __ge__ = _operator("greater_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    def __divmod__(self, other: TensorLike) -> tuple["Tensor", "Tensor"]:
        return self // other, self % other

    def __rdivmod__(self, other: TensorLike) -> tuple["Tensor", "Tensor"]:
        return xp.floor_divide(other, self), xp.remainder(other, self)

    def __neg__(self) -> "Tensor":
        return xp.negative(self)

    def __pos__(self) -> "Tensor":
        return xp.positive(self)

    def __abs__(self) -> "Tensor":
        return xp.abs(self)

    def __invert__(self) -> "Tensor":
        return xp.bitwise_invert(self)

    def to_device(self, device: Context, /, *, stream: object = None) -> "Tensor":
        """This tensor if it is on `device`, else a copy there."""
        return xp.asarray(self, device=device)

    def astype(self, dtype: Any, *, copy: bool = True) -> "Tensor":
        return xp.astype(self, dtype, copy=copy)

    def copy(self) -> "Tensor":
        """A row-major copy, made in the engine."""
        return xp.asarray(self, copy=True)

    def fill(self, value: TensorLike) -> Self:
        self[...] = value
        return self

    def reshape(self, *shape: Any, copy: bool | None = None) -> "Tensor":
        return xp.reshape(self, spread(shape), copy=copy)

    def flatten(self) -> "Tensor":
        return self.reshape(-1, copy=True)

    def transpose(self, *axes: Any) -> "Tensor":
        """The axes in the order given, or else reversed."""
        return xp.transpose(self, spread(axes) if axes else None)

    def sort(self, axis: int = -1, *, descending: bool = False) -> None:
        """Sort in place."""
        with xp.dispatch.writing(self):
            self[...] = xp.sort(self, axis, descending=descending)

    def nonzero(self) -> tuple["Tensor", ...]:
        return xp.nonzero(self)

    def sum(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> "Tensor":
        return xp.sum(self, axis, dtype=dtype, keepdims=keepdims)

    def prod(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> "Tensor":
        return xp.prod(self, axis, dtype=dtype, keepdims=keepdims)

    def mean(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> "Tensor":
        return xp.mean(self, axis, dtype=dtype, keepdims=keepdims)

    all = _method("all")
    any = _method("any")
    argmax = _method("argmax")
    argmin = _method("argmin")
    argsort = _method("argsort")
    clip = _method("clip")
    conj = _method("conj")
    cumprod = _method("cumprod")
    cumsum = _method("cumsum")
    diagonal = _method("diagonal")
    dot = _method("dot")
    max = _method("max")
    min = _method("min")
    ravel = _method("ravel")
    repeat = _method("repeat")
    round = _method("round")
    searchsorted = _method("searchsorted")
    squeeze = _method("squeeze")
    std = _method("std")
    swapaxes = _method("swapaxes")
    take = _method("take")
    trace = _method("trace")
    var = _method("var")
    conjugate = conj


def read_only(part: Tensor) -> Tensor:
    """For a fresh copy that stands for a view, as `z.real` does: a write to it must raise."""
    buffer = ReadOnlyBuffer(part.buffer.context, None, part.buffer.layout)
    buffer.take_contents(part.buffer)
    return Tensor(buffer, part.layout, part.offset)


_OPERAND_TYPES = (Tensor, float, int, complex, np.ndarray, np.generic, list, tuple)
