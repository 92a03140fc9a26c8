"""`@operator`: what the vendor's schema says of an operator, beyond its Python signature."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, NamedTuple

from opwire.array_api.catalog import Parameters, Result, api
from opwire.array_api.dispatch import copy_into
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.torch_npu.operands import target


class Traits(NamedTuple):
    # The arguments that it writes to.
    writes: tuple[str, ...] = ()
    # The arguments for which None means the default.
    nullable: tuple[str, ...] = ()
    # The keywords that take its results, in its `.out` form. `out` may take them all, as a list.
    out: tuple[str, ...] = ()
    # Whether that form also takes a `workspace`, which opwire has no use for.
    workspace: bool = False
    # The manual's name for an argument, and the schema's.
    spelled: Mapping[str, str] = {}
    # The arguments that must be left at their defaults.
    unsupported: tuple[str, ...] = ()


# The namespace of the operators that the vendor keeps apart.
ATB = "torch_npu.atb"
# Both go by an operator's bare name.
TRAITS: dict[str, Traits] = {}
OPERATORS: dict[str, Callable[..., Any]] = {}


def operator(
    namespace: str = "torch_npu",
    *,
    writes: str = "",
    nullable: str = "",
    out: str = "",
    workspace: bool = False,
    spelled: Mapping[str, str] | None = None,
    unsupported: str = "",
    served: bool = True,
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """`api`, with `Traits`. Several names are written in one string, with spaces between."""
    given = Traits(
        tuple(writes.split()),
        tuple(nullable.split()),
        tuple(out.split()),
        workspace,
        spelled or {},
        tuple(unsupported.split()),
    )

    def define(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        signature = inspect.signature(function)
        # As in PyTorch's own functions, `self` may be passed as `input`.
        is_method = "self" in signature.parameters
        traits = given._replace(spelled={"input": "self", **given.spelled}) if is_method else given
        TRAITS[function.__name__] = traits
        is_plain = traits == Traits(traits.writes)
        # A call by name could show nothing of an operator that only writes.
        is_served = served and namespace != ATB and signature.return_annotation is not None
        whole: Callable[Parameters, Result] = (
            function if is_plain else _with_traits(function, traits)
        )
        public = api(namespace, served=is_served)(whole)
        has_out = traits.out or "out" in traits.writes
        vars(public).update(default=public, **{"out": public} if has_out else {})
        OPERATORS[function.__name__] = public
        return public

    return define


def _with_traits(function: Callable[..., Any], traits: Traits) -> Callable[..., Any]:
    parameters = inspect.signature(function).parameters
    positional = [name for name, x in parameters.items() if x.kind is not x.KEYWORD_ONLY]
    defaults = {name: parameters[name].default for name in traits.nullable + traits.unsupported}

    outs = ("out", *traits.out) if traits.out else ()
    unchecked = next((n for n, name in enumerate(positional) if name in defaults), len(positional))

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not kwargs and len(args) <= unchecked:
            return function(*args)
        for theirs in traits.spelled.keys() & kwargs.keys():
            if (name := traits.spelled[theirs]) in kwargs:
                raise TypeError(f"got both {theirs} and {name}; they name one argument")
            kwargs[name] = kwargs.pop(theirs)
        targets = {name: x for name in outs if (x := kwargs.pop(name, None)) is not None}
        if traits.workspace:
            kwargs.pop("workspace", None)
        given = dict(zip(positional, args, strict=False))
        if len(given) < len(args) or not given.keys().isdisjoint(kwargs):
            return function(*args, **kwargs)  # for Python's own error
        given |= kwargs
        for name in defaults.keys() & given.keys():
            value, default = given[name], defaults[name]
            if value is None and name in traits.nullable:
                del given[name]
            elif name in traits.unsupported and not _is_default(value, default):
                raise ValueError(f"{name} is not supported; expected its default, {default!r}")
        results = function(**given)
        return _stored(results, targets) if targets else results

    return call


def _is_default(value: Any, default: Any) -> bool:
    if default is None:
        return value is None or (isinstance(value, list | tuple) and not value)
    return isinstance(value, int | float | str) and value == default


def store(name: str, destination: Any, result: Tensor) -> Tensor:
    """Write `result` into an argument that has its dtype and shape."""
    if target(name, destination).layout.spec != result.layout.spec:
        raise ValueError(
            f"{name} has dtype {destination.dtype} and shape {destination.shape}; "
            f"expected {result.dtype} and {result.shape}"
        )
    # A cache that is both an operand and its own `out` holds the result already.
    if any(getattr(destination, x) != getattr(result, x) for x in ("buffer", "offset", "layout")):
        copy_into([destination], [result])
    return destination  # type: ignore[no-any-return]


def _is_placeholder(result: Tensor) -> bool:
    """Whether it stands for a result that was not asked for. Programs pass any tensor for that."""
    return result.shape in ((0,), (1,)) and result.dtype in dtypes.FLOATING


def _stored(results: Any, targets: dict[str, Any]) -> Any:
    named = [
        (name, x)
        for name, given in targets.items()
        for x in (given if isinstance(given, list | tuple) else [given])
    ]
    values = results if isinstance(results, tuple) else (results,)
    if len(named) != len(values):
        raise ValueError(f"{', '.join(targets)}: got {len(named)} tensors; expected {len(values)}")
    stored = [
        x if place and _is_placeholder(value) else store(name, x, value)
        for place, ((name, x), value) in enumerate(zip(named, values, strict=True))
    ]
    return tuple(stored) if isinstance(results, tuple) else stored[0]
