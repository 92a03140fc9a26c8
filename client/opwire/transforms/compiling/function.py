"""`compile`: a function that is traced once for each signature, and then replayed."""

import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper
from operator import attrgetter
from types import MethodType
from typing import Any, TypeVar, cast

from opwire.transforms.compiling.variants import Variants

Function = TypeVar("Function", bound=Callable[..., Any])


class Compiled:
    """What `compile` returns. As a method, it keeps programs for each object while that lives."""

    def __init__(self, fun: Callable[..., Any]) -> None:
        update_wrapper(self, fun, updated=())
        self._fun = fun
        self._name = getattr(fun, "__qualname__", type(fun).__name__)
        self._variants = Variants(self._name)
        self._of_objects: dict[int, tuple[Variants, object]] = {}

    def __repr__(self) -> str:
        return f"<compiled {self._name}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._variants.call(self._fun, args, kwargs)

    def __get__(self, instance: object, _: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self._call_on, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A copy has no programs, since those hold the tensors of the original."""
        with suppress(KeyError, AttributeError):  # a decorated function goes by its name
            named: object = attrgetter(self._name)(sys.modules[self.__module__])
            if named is self:
                return self._name
        return Compiled, (self._fun,)

    def _call_on(self, instance: object, /, *args: Any, **kwargs: Any) -> Any:
        known, key = self._of_objects, id(instance)
        if key not in known:
            if not type(instance).__weakrefoffset__:
                return self._variants.call(self._fun, (instance, *args), kwargs)
            known[key] = (
                Variants(self._name),
                weakref.ref(instance, lambda _: known.pop(key, None)),
            )
        return known[key][0].call(MethodType(self._fun, instance), args, kwargs)


def compile(fun: Function) -> Function:
    """`fun`, traced once for each signature of its arguments, and then replayed by the engine.

    Each call sends one small message, however much `fun` does. Its Python code runs only while it
    is traced, and cannot read a tensor's values then. Tensors that it closes over are captured by
    reference, and its writes to them and to its arguments are replayed. It is traced again when a
    global, closure variable or attribute that it names has changed.
    """
    if not callable(fun):
        raise TypeError(f"opwire.compile: fun is a {type(fun).__name__}; expected a function")
    return cast(Function, Compiled(fun))
