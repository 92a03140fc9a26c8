"""MindSpore's `Tensor`, a face on an opwire tensor."""

import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import numpy as np

import opwire.array_api as xp
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import writing
from opwire.array_api.promotion import cast
from opwire.array_api.recording import thread
from opwire.mindspore import release, views
from opwire.mindspore.dtype import BY_ELEMENT, Type, element_of
from opwire.mindspore.functions.promotion import stored
from opwire.mindspore.host_arrays import convertible
from opwire.mindspore.later import FUNCTIONS
from opwire.mindspore.later.methods import METHODS, STORED
from opwire.mindspore.paths import module_at
from opwire.prims import dtypes
from opwire.prims.layout import Shape
from opwire.runtime.buffers import Buffer
from opwire.transforms import stop_gradient
from opwire.transforms.trees import map_leaves, register_tree_node
from opwire.wire.pieces import Array

# Python numbers are narrower in MindSpore than in NumPy.
_NARROWED = {dtypes.float64: dtypes.float32, dtypes.complex128: dtypes.complex64}
_ATOMS = frozenset({bool, int, float, str, slice, type(None)})


class _Stopping(threading.local):
    # How many transforms were under way at `without_gradient`. Those begun later are not stopped.
    depth = 0


_stopping = _Stopping()


@contextmanager
def without_gradient() -> Iterator[None]:
    """What is computed inside is a constant to the gradients that are being taken."""
    outer, _stopping.depth = _stopping.depth, thread.transforms
    try:
        yield
    finally:
        _stopping.depth = outer


def unwrapped(value: Any, seen: set[Buffer] | None = None) -> Any:
    """`value` with opwire's tensors and dtypes for MindSpore's. `seen` collects their buffers."""

    def leaf(x: Any) -> Any:
        x = x.to_opwire() if isinstance(x, Tensor) else x
        if seen is not None and isinstance(x, xp.Tensor):
            seen.add(x.buffer)
        return element_of(x) if isinstance(x, Type) else x

    return map_leaves(leaf, value, Tensor)


def _operands(args: tuple[Any, ...], seen: set[Buffer]) -> list[Any]:
    """`unwrapped(args, seen)`, with no walk of a tree for the usual arguments."""
    plain = []
    for arg in args:
        if isinstance(arg, Tensor):
            plain.append(x := arg._value)
            seen.add(x.buffer)
        else:
            plain.append(arg if type(arg) in _ATOMS else unwrapped(arg, seen))
    return plain


def _result(x: Any, seen: set[Buffer] | None) -> Any:
    if not isinstance(x, xp.Tensor):
        return BY_ELEMENT[x] if isinstance(x, np.dtype) else x
    if seen is not None:
        buffer, layout = x.buffer, x.layout
        whole = layout.contiguous and layout.size == buffer.layout.size
        if buffer in seen or not whole or type(buffer.handle) is bytes:
            x = x.copy()
        seen.add(buffer)
    return Tensor.from_opwire(x)


def wrapped(value: Any, seen: set[Buffer] | None = None) -> Any:
    """The inverse of `unwrapped`. Given `seen`, no result shares memory with another tensor."""
    if isinstance(value, xp.Tensor):
        return _result(value, seen)
    return map_leaves(lambda x: _result(x, seen), value, Tensor)


def lifted(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function on opwire's tensors as one on MindSpore's, whose results are never views."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        seen: set[Buffer] = set()
        keywords = kwargs and unwrapped(kwargs, seen)
        return wrapped(function(*_operands(args, seen), **keywords), seen)

    return call


def lifted_as(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """As `lifted`, but in release 2 the result is a view where MindSpore's `name` gives one."""
    copying = lifted(function)
    if name not in views.FUNCTIONS:
        return copying

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if release.is_old() or not (args and isinstance(args[0], Tensor)):
            return copying(*args, **kwargs)
        result = wrapped(function(*_operands(args, set()), **(kwargs and unwrapped(kwargs))))
        if release.is_assumed():
            results = result if isinstance(result, tuple) else (result,)
            # A write to `x[0]` reaches `x` in both releases.
            if not (name == "getitem" and type(args[1]) is int):
                views.note(args[0], results)
            if args[0]._is_updated:
                _ParameterView.convert(results, args[0]._value.buffer)
        return result

    return call


def _method(name: str) -> Callable[..., Any]:
    return lifted(FUNCTIONS[name])


def _operators(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The plain and reflected forms of an operator."""
    function = _method(name)
    return function, lambda self, other: function(other, self)


def _storing(name: str, compute: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: "Tensor", *args: Any, **kwargs: Any) -> "Tensor":
        x = self._value
        with writing(x):
            version = x.buffer.version
            x[...] = stored("the result", compute(x, *unwrapped(args), **unwrapped(kwargs)), x)
            views.note_plain_write(x.buffer, version)
        return self

    method.__name__ = name
    return api("mindspore.Tensor", served=False)(method)


@api("mindspore", served=False)
def tensor(input_data: Any, dtype: Type | None = None) -> "Tensor":
    """A tensor from a number, nested lists, a NumPy array or another tensor."""
    element = None if dtype is None else element_of(dtype)
    if isinstance(input_data, xp.Tensor):
        return Tensor.from_opwire(input_data if element is None else cast(input_data, element))
    if isinstance(input_data, Tensor):
        return Tensor.from_opwire(xp.asarray(input_data.to_opwire(), element, copy=True))
    array = np.asarray(input_data)
    if element is None and not isinstance(input_data, np.ndarray | np.generic):
        element = _NARROWED.get(array.dtype)
    return Tensor.from_opwire(xp.asarray(array, element))


class Tensor:
    """An array with MindSpore's dtypes and promotion. It copies any input but an opwire tensor."""

    __slots__ = ("__dict__", "__weakref__", "_value")
    _value: xp.Tensor
    # NumPy must leave `array + tensor` to the reflected operators.
    __array_priority__ = 100
    # Whether its memory is a Parameter's, which `assign` and the optimisers write to.
    _is_updated = False

    def __init__(
        self,
        input_data: Any = None,
        dtype: Type | None = None,
        shape: Shape | None = None,
        init: Any = None,
        const_arg: bool = False,
    ) -> None:
        if init is not None and input_data is None and shape is not None:
            initializer = module_at("initializers").initializer
            input_data = initializer(init, shape, dtype or BY_ELEMENT[dtypes.float32]).to_opwire()
        elif shape is not None or init is not None:
            raise ValueError("mindspore.Tensor: expected either input_data, or shape and init")
        self._value = tensor(input_data, dtype)._value

    @staticmethod
    def from_opwire(value: xp.Tensor) -> "Tensor":
        """A tensor that shares the memory of `value`."""
        if value.buffer.traced is not None and 0 < _stopping.depth == thread.transforms:
            value = stop_gradient(value)
        made = object.__new__(Tensor)
        made._value = value
        return made

    @staticmethod
    def from_numpy(array: Array) -> "Tensor":
        return Tensor(array)

    def to_opwire(self) -> xp.Tensor:
        """The opwire tensor that shares this one's memory."""
        return self._value

    __opwire_tensor__ = to_opwire

    def _readable(self) -> xp.Tensor:
        """MindSpore lets a function that is being differentiated read its values."""
        x = self._value
        return x if x.buffer.traced is None else stop_gradient(x)

    def asnumpy(self) -> Array:
        """Wait for the values and return a copy of them."""
        return convertible(self._readable().numpy())

    numpy = asnumpy

    @property
    def dtype(self) -> Type:
        return BY_ELEMENT[self._value.dtype]

    shape = property(lambda self: self._value.shape)
    ndim = property(lambda self: self._value.ndim)
    size = property(lambda self: self._value.size)
    itemsize = property(lambda self: self._value.itemsize)
    nbytes = property(lambda self: self._value.nbytes)
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))  # noqa: N815
    device = property(lambda self: "CPU")
    has_init = False

    def item(self) -> Any:
        return self._readable().item()

    def tolist(self) -> Any:
        return self._readable().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self._readable().__array__(dtype, copy)

    def __bool__(self) -> bool:
        return bool(self._readable())

    def __int__(self) -> int:
        return int(self._readable())

    def __float__(self) -> float:
        return float(self._readable())

    def __index__(self) -> int:
        return operator.index(self._value)

    def __len__(self) -> int:
        return len(self._value)

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[position] for position in range(len(self)))

    def __str__(self) -> str:
        return str(self.asnumpy())

    def __repr__(self) -> str:
        gap = "\n" if self.ndim > 1 else " "
        return f"Tensor(shape={list(self.shape)}, dtype={self.dtype}, value={gap}{self.asnumpy()})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __copy__(self) -> "Tensor":
        return Tensor(self)

    def __setitem__(self, key: Any, value: Any) -> None:
        key = unwrapped(key)
        if release.is_assumed():
            views.check_write(self, key, value)
        x = self._value
        version = x.buffer.version
        x[key] = unwrapped(value)
        views.note_plain_write(x.buffer, version)

    def __eq__(self, other: object) -> Any:
        return self.equal(other) if isinstance(other, _COMPARABLE) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return self.ne(other) if isinstance(other, _COMPARABLE) else NotImplemented

    def __invert__(self) -> Any:
        return self.logical_not() if self._value.dtype is dtypes.bool_ else self.invert()

    __hash__ = object.__hash__
    __getitem__ = lifted_as("getitem", xp.indexing.getitem)
    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __floordiv__, __rfloordiv__ = _operators("floor_div")
    __mod__, __rmod__ = _operators("floor_mod")
    __pow__, __rpow__ = _operators("pow")
    __matmul__, __rmatmul__ = _operators("matmul")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lt__, __le__, __gt__, __ge__ = map(_method, ("less", "le", "gt", "ge"))
    __neg__, __abs__ = _method("neg"), _method("abs")
    __pos__ = copy = __copy__

    def astype(self, dtype: Any, copy: bool = True) -> "Tensor":
        """A copy in `dtype`, which may also be a NumPy dtype or its name."""
        named = _NARROWED[dtypes.float64] if dtype is float else unwrapped(dtype)
        return Tensor.from_opwire(self._value.astype(named))

    def to(self, dtype: Any, non_blocking: bool = False, copy: bool = False) -> "Tensor":
        """A copy in a dtype, or in another tensor's. A device changes nothing."""
        if isinstance(dtype, str) and dtype.partition(":")[0] in ("CPU", "GPU", "Ascend"):
            return self.astype(self.dtype)
        return self.astype(dtype.dtype if isinstance(dtype, Tensor) else dtype)

    def type(self, dtype: Any = None) -> Any:
        return str(self.dtype) if dtype is None else self.astype(dtype)

    def move_to(self, to: str, blocking: bool = True) -> "Tensor":
        return self.to(to)

    def value(self) -> "Tensor":
        return self

    def init_data(self) -> "Tensor":
        """Initialisers have already run."""
        return self

    to_tensor = init_data

    def assign_value(self, value: "Tensor") -> "Tensor":
        return self.copy_(value)  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"mindspore.{type(self).__name__} has no attribute {name!r}")


class _ParameterView(Tensor):
    """A view of a Parameter while no release has been chosen. Each use of it is checked."""

    __slots__ = ()
    _is_updated = True
    # The view, its buffer's updates when it was made, and the recorder of the trace that made it.
    _viewed: tuple[xp.Tensor, int, object]

    @classmethod
    def convert(cls, results: tuple[Tensor, ...], buffer: Buffer) -> None:
        for view in results:
            if (x := view._value).buffer is buffer:
                vars(view)["_viewed"] = x, views.updates_of(buffer), thread.recorder
                view.__class__ = cls

    @property
    def _value(self) -> xp.Tensor:  # type: ignore[override]
        x, updates, maker = self._viewed
        views.check_read(x.buffer, updates)
        if (recorder := thread.recorder) is not None and recorder is not maker:
            recorder.repeat(partial(views.check_read, x.buffer, updates))
        return x

    # No update changes these.
    shape = property(lambda self: self._viewed[0].shape)
    ndim = property(lambda self: self._viewed[0].ndim)
    size = property(lambda self: self._viewed[0].size)
    dtype = property(lambda self: BY_ELEMENT[self._viewed[0].dtype])

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self.asnumpy(),)


for _name, _function in METHODS.items():
    setattr(Tensor, _name, lifted_as(_name, _function))
for _name, _function in STORED.items():
    setattr(Tensor, _name, _storing(_name, _function))

# A `Parameter` is left a leaf: `grad` knows it by identity, so `compile` takes it by reference.
for _kind in (Tensor, _ParameterView):
    register_tree_node(_kind, lambda x: ([x._value], None), lambda _, xs: Tensor.from_opwire(*xs))

_COMPARABLE = (Tensor, xp.Tensor, int, float, complex, np.generic, np.ndarray)
