"""The `@api` decorator, and the table of public functions that it fills."""

import importlib
import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

from opwire.wire.errors import OpwireError
from opwire.wire.messages import FunctionInfo, FunctionList

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# Every tensor function, by its dotted name below `opwire`. `/v1/ops` serves these and no others.
FUNCTIONS: dict[str, Callable[..., Any]] = {}
# The modules that fill it. Some load only when they are asked for.
FRONT_ENDS = (
    "opwire",
    "opwire.nn",
    "opwire.torch_npu",
    "opwire.kdnn",
    "opwire.aclnn",
    "opwire.mindspore",
)
# The front ends that take another library's tensors once something here converts them, and those
# adapters. Each is called with the function, its arguments and its keywords.
_ADAPTABLE = ("torch_npu",)
ADAPTERS: dict[str, Callable[..., Any]] = {}

BAD_ARGUMENT = (TypeError, ValueError, IndexError, OverflowError)


def name_error(error: Exception, function: str) -> None:
    """Open the message with the function's name, in place of any that it called."""
    if not isinstance(error, OpwireError) and len(error.args) == 1:
        message = error.__dict__.setdefault("unnamed_message", error.args[0])
        error.args = (f"{function}: {message}",)


def _adaptable(function: Callable[..., Any], front_end: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        adapter = ADAPTERS.get(front_end)
        return adapter(function, args, kwargs) if adapter else function(*args, **kwargs)

    return call


def api(
    namespace: str = "", *, served: bool = True
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Mark a public function of `opwire.<namespace>`: its errors name it, and servers offer it."""

    def register(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        name = f"{namespace}.{function.__name__}".lstrip(".")
        shown = name if namespace else f"opwire.{name}"
        front_end = namespace.partition(".")[0]
        call = _adaptable(function, front_end) if front_end in _ADAPTABLE else function

        @wraps(function)
        def named(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            try:
                return call(*args, **kwargs)
            except BAD_ARGUMENT as error:
                name_error(error, shown)
                raise

        if served:
            FUNCTIONS[name] = named
        return named

    return register


@cache
def served_functions() -> dict[str, Callable[..., Any]]:
    for module in FRONT_ENDS:
        importlib.import_module(module)
    return FUNCTIONS


@cache
def function_list() -> FunctionList:
    listed = []
    for name, function in sorted(served_functions().items()):
        parameters = inspect.signature(function).parameters.values()
        signature = inspect.Signature([x.replace(annotation=x.empty) for x in parameters])
        summary = (inspect.getdoc(function) or "").partition("\n")[0]
        listed.append(FunctionInfo(name, str(signature), summary))
    return FunctionList(listed)
