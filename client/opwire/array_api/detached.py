"""Python numbers read from a tensor that is being differentiated. They carry no derivative.

Code may look at them, but a result computed from them would have a wrong derivative.
"""

import sys
import warnings
from collections.abc import Callable
from typing import Any, Self

from opwire.array_api.reading import only_element
from opwire.array_api.tensor import Tensor, tensor_method
from opwire.array_api.tracing import Trace, UnreadableError, innermost

_LOST = "a Python number read from a tensor that is being differentiated has no derivative"
_ADVICE = "compute with the tensor itself, or read opwire.stop_gradient of it"


def _arithmetic(name: str) -> Callable[..., Any]:
    def method(self: "DetachedFloat", *others: Any) -> Any:
        result = getattr(float, name)(self, *others)
        if type(result) is not float:
            return result
        for x in (self, *others):
            if isinstance(x, DetachedFloat) and not x.trace.finished:
                return DetachedFloat(result, x.trace)
        return result

    return method


class DetachedFloat(float):
    """What `item` gives. It and the results of its arithmetic cannot go back into a tensor."""

    __slots__ = ("trace",)
    trace: Trace

    def __new__(cls, value: float, trace: Trace) -> Self:
        self = super().__new__(cls, value)
        self.trace = trace
        return self

    def as_operand(self) -> float:
        """The plain float, once there is no derivative left to lose."""
        if not self.trace.finished:
            raise UnreadableError(f"{_LOST}; {_ADVICE}")
        return self.real

    def __float__(self) -> float:
        _, is_ours = _caller()
        return self.as_operand() if is_ours else self.real

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (self.real,)


for _name in ("add", "sub", "mul", "truediv", "mod", "pow"):
    setattr(DetachedFloat, f"__{_name}__", _arithmetic(f"__{_name}__"))
    setattr(DetachedFloat, f"__r{_name}__", _arithmetic(f"__r{_name}__"))
for _name in ("__neg__", "__pos__", "__abs__"):
    setattr(DetachedFloat, _name, _arithmetic(_name))


@tensor_method("item")
def item(self: Tensor) -> Any:
    """The only element, as a Python number."""
    value, trace = only_element(self), innermost([self])
    if trace is None:
        return value
    return DetachedFloat(value, trace) if type(value) is float else converted(value, self)


tensor_method("__float__")(lambda x: float(converted(only_element(x), x)))
tensor_method("__complex__")(lambda x: complex(converted(only_element(x), x)))


def converted(value: Any, x: Tensor) -> Any:
    """The number for `float(x)` and `math`, which Python strips of any mark.

    A function of opwire's that converts an argument would compute with it, so that is refused.
    """
    if innermost([x]) is not None:
        level, is_ours = _caller()
        if is_ours:
            raise UnreadableError(f"an argument must be a constant, as {_LOST}; {_ADVICE}")
        warnings.warn(f"{_LOST}; {_ADVICE}", stacklevel=level)
    return value


def _caller() -> tuple[int, bool]:
    """Who asked for the conversion under way: a `stacklevel`, and whether it is opwire's code."""
    level, plumbing = 1, (__name__, Tensor.__module__)
    while (module := sys._getframe(level).f_globals.get("__name__", "")) in plumbing:
        level += 1
    return level, module.startswith("opwire.")
