"""`Parameter`: a named tensor that is updated in place."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import opwire.array_api as xp
from opwire.array_api.arguments import require_choice
from opwire.mindspore.dtype import BY_ELEMENT
from opwire.mindspore.functions.registry import OPERATORS
from opwire.mindspore.tensors import Tensor, unwrapped
from opwire.prims import dtypes


class Parameter(Tensor):
    """A named tensor that is updated in place, and that `grad` can take as a weight."""

    __slots__ = (
        "_own",
        "_stand_ins",
        "layerwise_parallel",
        "name",
        "parallel_optimizer",
        "requires_grad",
    )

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
        self.name = "Parameter" if name is None else name
        self.requires_grad = requires_grad
        self.layerwise_parallel, self.parallel_optimizer = layerwise_parallel, parallel_optimizer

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
        """Take the values of `data`, by the rules of `ops.assign`."""
        OPERATORS["assign"](self._value, unwrapped(data))
        return self

    def clone(self, init: str = "same") -> "Parameter":
        """A new parameter with the "same" values, or with "zeros" or "ones"."""
        makers: dict[str, Any] = {
            "same": xp.Tensor.copy,
            "zeros": xp.zeros_like,
            "ones": xp.ones_like,
        }
        require_choice("mindspore.Parameter.clone: init", init, list(makers))
        return Parameter(makers[init](self._value), self.name, self.requires_grad)

    def __copy__(self) -> "Parameter":
        return self.clone()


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

    def clone(self, prefix: str, init: str = "same") -> "ParameterTuple":
        """Clones, each named `prefix.name`."""
        clones = ParameterTuple(parameter.clone(init) for parameter in self)
        for clone in clones:
            clone.name = f"{prefix}.{clone.name}"
        return clones
