"""The `Tensor`. Its methods forward to the namespace's functions, which are built on it."""

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, ClassVar, Self, TypeAlias, TypeVar, Union

import numpy as np

from opwire.array_api.catalog import BAD_ARGUMENT, FUNCTIONS, name_error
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
Function = TypeVar("Function", bound=Callable[..., Any])

_functions: dict[str, Callable[..., "Tensor"]] = FUNCTIONS


def tensor_method(name: str) -> Callable[[Function], Function]:
    """Make a function the method that `Tensor` declares under this name."""

    def attach(function: Function) -> Function:
        assert name in Tensor.__annotations__
        setattr(Tensor, name, function)
        return function

    return attach


def _operator(name: str, *, reflected: bool = False) -> _Binary:
    def method(self: "Tensor", other: TensorLike) -> Any:
        if not isinstance(other, _OPERAND_TYPES):
            return NotImplemented
        # The public function's wrapper, which only names errors, would add a tenth to the call.
        function = FUNCTIONS[name].__wrapped__  # type: ignore[attr-defined]
        try:
            return function(other, self) if reflected else function(self, other)
        except BAD_ARGUMENT as error:
            name_error(error, f"opwire.{name}")
            raise

    return method


def _operators(name: str) -> tuple[_Binary, _Binary, _Binary]:
    """The plain, reflected and in-place forms of an operator."""

    def in_place(self: "Tensor", other: TensorLike) -> Any:
        if not isinstance(other, _OPERAND_TYPES):
            return NotImplemented
        return self._update(_functions[name], other)

    return _operator(name), _operator(name, reflected=True), in_place


def _method(name: str) -> Callable[..., "Tensor"]:
    def method(self: "Tensor", *args: Any, **kwargs: Any) -> Any:
        return _functions[name](self, *args, **kwargs)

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
        return _functions["matrix_transpose"](self)

    @property
    def real(self) -> "Tensor":
        return read_only(_functions["real"](self)) if self.dtype in dtypes.COMPLEX else self

    @property
    def imag(self) -> "Tensor":
        return read_only(_functions["imag"](self))

    # The modules that know how to read, print, index and write define these.
    numpy: ClassVar[Callable[["Tensor"], Array]]
    item: ClassVar[Callable[["Tensor"], Any]]
    sort: ClassVar[Callable[..., None]]
    __bool__: ClassVar[Callable[["Tensor"], bool]]
    __float__: ClassVar[Callable[["Tensor"], float]]
    __complex__: ClassVar[Callable[["Tensor"], complex]]
    __repr__: ClassVar[Callable[["Tensor"], str]]
    __format__: ClassVar[Callable[["Tensor", str], str]]
    __iter__: ClassVar[Callable[["Tensor"], Iterator["Tensor"]]]
    __getitem__: ClassVar[Callable[["Tensor", Any], "Tensor"]]
    __setitem__: ClassVar[Callable[["Tensor", Any, TensorLike], None]]
    __array_ufunc__: ClassVar[Callable[..., Any]]
    __array_function__: ClassVar[Callable[..., Any]]
    __dlpack__: ClassVar[Callable[..., Any]]
    __dlpack_device__: ClassVar[Callable[["Tensor"], tuple[int, int]]]
    _update: ClassVar[Callable[..., "Tensor"]]

    async def numpy_async(self) -> Array:
        """`numpy`, for an asyncio program."""
        return await awaited(self.device, self.numpy)

    async def item_async(self) -> Any:
        """`item`, for an asyncio program."""
        return await awaited(self.device, self.item)

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype not in dtypes.INTEGRAL:
            raise TypeError(
                f"a {self.dtype} tensor of shape {self.shape} is not an integer; "
                "expected an integer dtype and shape ()"
            )
        return operator.index(self.item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a tensor's values can only be read by copying them")
        return np.asarray(self.numpy(), dtype)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, "2021.12", "2022.12", "2023.12", "2024.12", "2025.12"):
            raise ValueError(f"api_version is {api_version!r}; expected 2021.12 to 2025.12")
        return sys.modules["opwire"]

    def __reduce__(self) -> tuple[Any, ...]:
        return _functions["asarray"], (self.numpy(),)

    def __copy__(self) -> "Tensor":
        return self.copy()

    def __deepcopy__(self, _: object) -> "Tensor":
        return self.copy()

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a tensor of shape () has no length")
        return self.shape[0]

    def __contains__(self, value: TensorLike) -> bool:
        return bool((self == value).any())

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
        return _functions["floor_divide"](other, self), _functions["remainder"](other, self)

    __neg__, __pos__ = _method("negative"), _method("positive")
    __abs__, __invert__ = _method("abs"), _method("bitwise_invert")

    def to_device(self, device: Context, /, *, stream: object = None) -> "Tensor":
        """This tensor if it is on `device`, else a copy there."""
        return _functions["asarray"](self, device=device)

    def astype(self, dtype: Any, *, copy: bool = True) -> "Tensor":
        return _functions["astype"](self, dtype, copy=copy)

    def copy(self) -> "Tensor":
        """A row-major copy, made in the engine."""
        return _functions["asarray"](self, copy=True)

    def fill(self, value: TensorLike) -> Self:
        self[...] = value
        return self

    def reshape(self, *shape: Any, copy: bool | None = None) -> "Tensor":
        return _functions["reshape"](self, spread(shape), copy=copy)

    def flatten(self) -> "Tensor":
        return self.reshape(-1, copy=True)

    def transpose(self, *axes: Any) -> "Tensor":
        """The axes in the order given, or else reversed."""
        return _functions["transpose"](self, spread(axes) if axes else None)

    def nonzero(self) -> tuple["Tensor", ...]:
        return tuple(_functions["nonzero"](self))

    def sum(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> "Tensor":
        return _functions["sum"](self, axis, dtype=dtype, keepdims=keepdims)

    def prod(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> "Tensor":
        return _functions["prod"](self, axis, dtype=dtype, keepdims=keepdims)

    def mean(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> "Tensor":
        return _functions["mean"](self, axis, dtype=dtype, keepdims=keepdims)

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
