"""`Parameter`: a named tensor that is updated in place."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import numpy as np

import opwire.array_api as xp
from opwire.array_api.promotion import cast
from opwire.mindspore.dtype import BY_ELEMENT, Type
from opwire.mindspore.functions.registry import OPERATORS
from opwire.mindspore.initializers import initializer
from opwire.mindspore.tensors import Tensor, unwrapped
from opwire.prims import dtypes

# The name of one that was given none. A cell then names it for its attribute.
UNNAMED = "Parameter"


class Parameter(Tensor):
    """A named tensor that is updated in place, and that `grad` can take as a weight."""

    # How often any parameter has been given new memory or been frozen. Programs depend on both.
    changes: ClassVar[int] = 0
    _is_updated = True

    def __init__(
        self,
        default_input: Any,
        name: str | None = None,
        requires_grad: bool = True,
        layerwise_parallel: bool = False,
        parallel_optimizer: bool = True,
    ) -> None:
        super().__init__(
            default_input, BY_ELEMENT[dtypes.int32] if type(default_input) is int else None
        )
        self.name = UNNAMED if name is None else name
        self._requires_grad = requires_grad
        self.layerwise_parallel, self.parallel_optimizer = layerwise_parallel, parallel_optimizer

    @property
    def requires_grad(self) -> bool:
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        Parameter.changes += value != self._requires_grad
        self._requires_grad = value

    @property
    def _value(self) -> xp.Tensor:
        if not self._stand_ins:
            return self._own
        if (value := self._stand_ins.get(threading.get_ident())) is not None:
            return value
        # The thread may work for that function, whose gradient would then miss this use.
        raise RuntimeError(
            f"mindspore.Parameter: another thread is taking a gradient in {self.name}; "
            "use it in that thread, or once that call has returned"
        )

    @_value.setter
    def _value(self, value: xp.Tensor) -> None:
        Parameter.changes += "_own" in vars(self)
        self._own = value
        self._stand_ins: dict[int, xp.Tensor] = {}

    @contextmanager
    def standing_for(self, value: xp.Tensor) -> Iterator[None]:
        """Be `value` to this thread for a while, so that a closure over the parameter is traced."""
        thread = threading.get_ident()
        outer, self._stand_ins[thread] = self._stand_ins.get(thread), value
        try:
            yield
        finally:
            if outer is None:
                del self._stand_ins[thread]
            else:
                self._stand_ins[thread] = outer

    def differentiated_value(self) -> xp.Tensor:
        """What this thread takes a gradient at, whether or not others are taking theirs."""
        return self._stand_ins.get(threading.get_ident(), self._own)

    def __repr__(self) -> str:
        return (
            f"Parameter (name={self.name}, shape={self.shape}, dtype={self.dtype}, "
            f"requires_grad={self.requires_grad})"
        )

    __str__ = __repr__
    data = property(lambda self: self)

    def value(self) -> Tensor:
        """A snapshot."""
        return Tensor(self)

    def set_data(self, data: Any, slice_shape: bool = False) -> Self:
        """Take the values of `data` in this dtype. Only with `slice_shape` may the shape change."""
        value = unwrapped(Tensor(data) if isinstance(data, np.ndarray) else data)
        if isinstance(value, xp.Tensor):
            if value.shape != self.shape and slice_shape:
                self._value = value.astype(self._value.dtype)
                return self
            if value.shape != self.shape and not value.size == self.size == 1:
                raise ValueError(
                    f"mindspore.Parameter: {self.name} has shape {self.shape}, and the new data "
                    f"{value.shape}"
                )
            value = cast(value, self._value.dtype).reshape(self.shape)
        OPERATORS["assign"](self._value, value)
        return self

    def set_dtype(self, dtype: Type) -> Type:
        if dtype != self.dtype:
            self._value = self.astype(dtype).to_opwire()
        return dtype

    def init_data(self, layout: None = None, set_sliced: bool = False) -> Self:
        """Parameters have their values from the start."""
        return self

    def clone(self, init: Any = "same") -> "Parameter":
        """A new parameter with the "same" values, or with those of an initializer."""
        same = isinstance(init, str) and init == "same"
        values = self if same else initializer(init, self.shape, self.dtype)
        return Parameter(values, self.name, self.requires_grad)

    def __copy__(self) -> "Parameter":
        return self.clone()

    copy = __copy__

    def __deepcopy__(self, memo: dict[int, Any]) -> "Parameter":
        clone = self.clone()
        vars(clone).update(self._attributes())
        return clone

    def __reduce__(self) -> tuple[Any, ...]:
        return Parameter, (self.asnumpy(),), self._attributes()

    def _attributes(self) -> dict[str, Any]:
        return {key: x for key, x in vars(self).items() if key not in ("_own", "_stand_ins")}


class ParameterTuple(tuple[Parameter, ...]):
    """A tuple that holds only parameters."""

    def __new__(cls, iterable: Iterable[Parameter]) -> Self:
        items = tuple(iterable)
        for item in items:
            if not isinstance(item, Parameter):
                raise TypeError(
                    f"mindspore.ParameterTuple: got a {type(item).__name__}; expected Parameters"
                )
        return super().__new__(cls, items)

    @classmethod
    def _make(cls, items: list[Any]) -> tuple[Any, ...]:
        """How a tree is rebuilt. Once its leaves are something else, this is a plain tuple."""
        return (cls if all(isinstance(x, Parameter) for x in items) else tuple)(items)

    def clone(self, prefix: str, init: Any = "same") -> "ParameterTuple":
        """Clones, each named `prefix.name`."""
        clones = ParameterTuple(parameter.clone(init) for parameter in self)
        for clone in clones:
            clone.name = f"{prefix}.{clone.name}"
        return clones


def load_all(updates: Iterable[tuple[str, Parameter, Any]], strict: bool = False) -> None:
    """Give each named parameter its value. If any value does not fit, none is changed."""
    checked = []
    for name, parameter, given in updates:
        if isinstance(given, str):
            raise RuntimeError(f"{name} is a Parameter in the network, and text in the checkpoint")
        value = given if isinstance(given, Tensor) else Tensor(given)
        ours, theirs = parameter.shape, value.shape
        # Releases differ in the axes of extent 1 that they keep at the end.
        shorter, longer = sorted((ours, theirs), key=len)
        if longer != shorter + (1,) * (len(longer) - len(shorter)):
            raise RuntimeError(
                f"{name} has shape {ours} in the network, and {theirs} in the checkpoint"
            )
        if value.dtype != parameter.dtype and (
            strict or value.dtype.parent != parameter.dtype.parent
        ):
            raise RuntimeError(
                f"{name} is {parameter.dtype} in the network, and {value.dtype} in the checkpoint"
            )
        checked.append((parameter, value))
    for parameter, value in checked:
        parameter.set_data(Tensor.from_opwire(value.to_opwire().reshape(parameter.shape)))
