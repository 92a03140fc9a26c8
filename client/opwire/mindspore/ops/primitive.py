"""`Primitive`, the base of the class forms, and the decorators that go with it."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Self

from opwire.mindspore.functions.registry import unserved
from opwire.mindspore.later import FUNCTIONS
from opwire.mindspore.tensors import lifted_as
from opwire.transforms.compiling.walk import Declared

CLASSES: dict[str, type] = {}
REQUIRED: Any = inspect.Parameter.empty


class Primitive(Declared):
    """An operator whose settings are given first, and its tensors later."""

    _guarded_values, _guarded_children, _guarded_methods = ("_edits",), "_children", ()
    _edits, _children = 0, ()

    def __setattr__(self, name: str, value: Any) -> None:
        """A compiled program has the settings built in, so it has to hear of a change."""
        if name in vars(self) and vars(self)[name] is not value:
            vars(self)["_edits"] = self._edits + 1
        super().__setattr__(name, value)

    def __init__(self, name: str | None = None) -> None:
        self.name = name or type(self).__name__

    def __repr__(self) -> str:
        return f"Prim[{self.name}]"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            f"opwire has no kernel for the primitive {self.name!r}, and runs no code of its users; "
            "write it with other operators"
        )

    def add_prim_attr(self, name: str, value: Any) -> Self:
        setattr(self, name, value)
        return self

    def _hint(self, *args: Any, **kwargs: Any) -> Self:
        """Where and when an operator runs is the server's choice, and changes no value."""
        return self

    set_device = shard = recompute = set_stage = place = _hint
    init_prim_io_names = set_prim_instance_name = _hint


PrimitiveWithInfer = PrimitiveWithCheck = Primitive


def define(name: str, function: str | Callable[..., Any], /, **defaults: Any) -> None:
    """The constructor takes `defaults`, in order, and each call passes them on by keyword."""
    if isinstance(function, str):
        call = lifted_as(function, FUNCTIONS[function])
    else:
        call = lifted_as(name, unserved(name, function))
    define_raw(name, call, **defaults)


def define_raw(name: str, call: Callable[..., Any], /, **defaults: Any) -> None:
    """As `define`, for a function of MindSpore's own tensors."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [inspect.Parameter(key, kind, default=value) for key, value in defaults.items()]
    )

    def remember(self: Primitive, *args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs).arguments if args or kwargs or needs else {}
        vars(self).update({"name": name}, **{**defaults, **given})

    def run(self: Primitive, *args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs, **{key: getattr(self, key) for key in defaults})

    needs = any(value is REQUIRED for value in defaults.values())
    members = {"__init__": remember, "__call__": run, "__signature__": signature}
    CLASSES[name] = type(name, (Primitive,), {**members, "__module__": "opwire.mindspore.ops"})


def only(function: str | Callable[..., Any], **supported: Any) -> Callable[..., Any]:
    """`function`, with further settings that must have the values given."""
    call = FUNCTIONS[function] if isinstance(function, str) else function

    def checked(*args: Any, **kwargs: Any) -> Any:
        for key, value in supported.items():
            if (given := kwargs.pop(key)) != value:
                raise ValueError(f"{key} is {given!r}; opwire offers only {value!r}")
        return call(*args, **kwargs)

    return checked


def ignoring(function: str | Callable[..., Any], *hints: str) -> Callable[..., Any]:
    """`function`, with further settings that change no result."""
    call = FUNCTIONS[function] if isinstance(function, str) else function
    return lambda *args, **kwargs: call(
        *args, **{k: x for k, x in kwargs.items() if k not in hints}
    )


def constexpr(
    fn: Any = None,
    get_instance: bool = True,
    name: str | None = None,
    reuse_result: bool = True,
    check: bool = True,
) -> Any:
    """Python runs as it is written, so a function needs no marking to run at compile time."""
    if fn is None:
        return partial(constexpr, get_instance=get_instance)
    return fn if get_instance else lambda: fn


def prim_attr_register(init: Callable[..., None]) -> Callable[..., None]:
    """A decorator for a primitive's `__init__`, that keeps its arguments as attributes."""

    @wraps(init)
    def remembering(self: Primitive, *args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(init).bind(self, *args, **kwargs)
        bound.apply_defaults()
        Primitive.__init__(self)
        vars(self).update(list(bound.arguments.items())[1:])
        init(self, *args, **kwargs)

    return remembering
