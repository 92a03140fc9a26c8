"""The differential functions: opwire's transforms in MindSpore's calling conventions."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from itertools import cycle
from typing import Any

import opwire.array_api as xp
from opwire import transforms
from opwire.array_api.arguments import at_least, integers
from opwire.array_api.catalog import api
from opwire.array_api.promotion import cast
from opwire.mindspore import release
from opwire.mindspore.functions.promotion import as_type
from opwire.mindspore.functions.registry import NAMESPACE, require_tensor
from opwire.mindspore.parameters import Parameter
from opwire.mindspore.tensors import lifted, unwrapped, wrapped
from opwire.prims import dtypes
from opwire.transforms.trees import flatten

__all__ = ["derivative", "get_grad", "grad", "jet", "jvp", "value_and_grad", "vjp", "vmap"]

Function = Callable[..., Any]
_public = api(NAMESPACE, served=False)


def _lowered(fn: Function) -> Function:
    return lambda *args, **kwargs: unwrapped(fn(*wrapped(args), **wrapped(kwargs)))


def _several(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, list | tuple) else (values,)


def _bare_if_one(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


@contextmanager
def standing_in(weights: Sequence[Parameter], values: Sequence[xp.Tensor]) -> Iterator[None]:
    """Give the parameters other values for a while, so that a closure over them is traced."""
    versions = [value.buffer.version for value in values]
    with ExitStack() as stack:
        for weight, value in zip(weights, values, strict=True):
            stack.enter_context(weight.standing_for(value))
        yield
    if versions != [value.buffer.version for value in values]:
        raise ValueError("fn updated one of its weights; update them after the gradient is taken")


def _varies(x: Any) -> bool:
    return isinstance(x, xp.Tensor) and x.dtype in dtypes.INEXACT


def _seeds(sens: Any, outputs: list[Any]) -> list[xp.Tensor]:
    """The cotangent of each floating output. One value may stand for all of them."""
    given = flatten(unwrapped(sens))[0]
    if len(given) not in (1, len(outputs)):
        raise ValueError(f"sens has {len(given)} values; expected one for each of {len(outputs)}")
    return [
        xp.broadcast_to(as_type("sens", seed, x.dtype), x.shape)
        for seed, x in zip(cycle(given), outputs, strict=False)
        if _varies(x)
    ]


class Pullback:
    """One run of `fn`, which gives its gradients in the arguments at `places` and in `weights`."""

    def __init__(
        self,
        fn: Function,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        places: Sequence[int],
        weights: Sequence[Parameter],
        has_aux: bool = False,
    ) -> None:
        weight_ids = set(map(id, weights))
        # By identity, since a tensor that is named twice has one gradient.
        self._slots = slots = {
            place: id(args[place]) if id(args[place]) in weight_ids else place for place in places
        }
        sources = {slots[place]: args[place] for place in places}
        sources |= {id(weight): weight.differentiated_value() for weight in weights}
        leaves, rebuild = self._leaves, self._rebuild = flatten(unwrapped(sources))
        for leaf in leaves:
            require_tensor(f"{NAMESPACE}.grad: an argument at grad_position", leaf)

        def traced(varying: list[xp.Tensor]) -> Any:
            supply = iter(varying)
            values = rebuild(next(supply) if _varies(x) else x for x in leaves)
            given = [wrapped(values[slots[k]]) if k in slots else x for k, x in enumerate(args)]
            with standing_in(weights, [values[id(weight)] for weight in weights]):
                result = unwrapped(fn(*given, **kwargs))
            if has_aux and not (isinstance(result, tuple | list) and len(result) > 1):
                raise ValueError(f"{NAMESPACE}.grad: has_aux is True; expected several outputs")
            return list(filter(_varies, flatten(result[0] if has_aux else result)[0])), result

        varying = list(filter(_varies, leaves))
        _, self._pull, value = transforms.vjp(traced, varying, has_aux=True)
        self._outputs = flatten(value[0] if has_aux else value)[0]
        self.value = wrapped(value, {x.buffer for x in leaves})

    def __call__(self, weights: Sequence[Parameter], sens: Any = 1) -> tuple[tuple[Any, ...], ...]:
        """The gradients in the arguments, and in these of the weights."""
        supply = iter(self._pull(_seeds(sens, self._outputs))[0])
        found = self._rebuild(
            next(supply) if _varies(x) else xp.zeros_like(x) for x in self._leaves
        )
        of_weights = [
            found[id(w)] if w.requires_grad else xp.zeros_like(found[id(w)]) for w in weights
        ]
        groups = tuple(found[slot] for slot in self._slots.values()), tuple(of_weights)
        return wrapped(groups, set())  # type: ignore[no-any-return]


def parameters_in(weights: Any) -> tuple[Parameter, ...]:
    parameters = () if weights is None else _several(weights)
    if not all(isinstance(weight, Parameter) for weight in parameters):
        raise TypeError("weights holds something other than Parameters; expected only those")
    return parameters


@_public
def value_and_grad(
    fn: Function,
    grad_position: Any = 0,
    weights: Any = None,
    has_aux: bool = False,
    return_ids: bool = False,
    sens_param: bool = False,
) -> Function:
    """As `grad`, but the function returns (what `fn` does, the gradients)."""
    if grad_position is None and weights is None:
        raise ValueError("grad_position and weights are both None; expected at least one")
    places = () if grad_position is None else integers("grad_position", grad_position)
    parameters = parameters_in(weights)
    is_bare = isinstance(weights, Parameter) and release.choose(
        "The gradient in one bare Parameter is a tuple in 1.8 and a tensor in 2", False, True
    )

    @wraps(fn, updated=())
    def both(*args: Any, **kwargs: Any) -> Any:
        args, sens = (args[:-1], args[-1]) if sens_param else (args, 1)
        if not all(0 <= place < len(args) for place in places):
            raise ValueError(
                f"{NAMESPACE}.grad: grad_position is {grad_position}; expected 0 to {len(args) - 1}"
            )
        pullback = Pullback(fn, args, kwargs, places, parameters, has_aux)
        of_args, of_weights = pullback(parameters, sens)
        if return_ids:
            of_args = tuple(zip(places, of_args, strict=True))
            of_weights = tuple(zip((w.name for w in parameters), of_weights, strict=True))
        groups = [_bare_if_one(of_args)] if places else []
        if weights is not None:
            groups.append(of_weights[0] if is_bare else of_weights)
        return pullback.value, _bare_if_one(groups)

    return both


@_public
def grad(
    fn: Function,
    grad_position: Any = 0,
    weights: Any = None,
    has_aux: bool = False,
    return_ids: bool = False,
    sens_param: bool = False,
) -> Function:
    """The gradient of the sum of `fn`'s outputs, in arguments, in Parameters or in both.

    With `has_aux` only the first output counts, and the others follow the gradients as a tuple.
    """
    both = value_and_grad(fn, grad_position, weights, has_aux, return_ids, sens_param)

    @wraps(fn, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = both(*args, **kwargs)
        return (found, tuple(value[1:])) if has_aux else found

    return gradient


@_public
def get_grad(gradients: Any, identifier: int | Parameter) -> Any:
    """The gradient for a position or a Parameter, among those that came with `return_ids`."""
    key = identifier.name if isinstance(identifier, Parameter) else identifier
    waiting = [gradients]
    for node in waiting:
        if isinstance(node, tuple) and node:
            if isinstance(node[0], int | str) and node[0] == key:
                return node[1]
            waiting += node
    raise ValueError(f"there is no gradient for {key!r}")


def _with_aux(fn: Function, has_aux: bool) -> Function:
    """`fn`, giving what is differentiated and then a tuple of what is only passed on, if any."""

    def split(*args: Any) -> tuple[Any, tuple[Any, ...]]:
        result = fn(*args)
        if has_aux and not (isinstance(result, tuple) and len(result) > 1):
            raise ValueError("has_aux is True; expected several outputs")
        return (result[0], (_bare_if_one(result[1:]),)) if has_aux else (result, ())

    return split


@_public
@lifted
def jvp(fn: Function, inputs: Any, v: Any, has_aux: bool = False) -> Any:
    """(fn(*inputs), its derivative in the direction `v`), and with `has_aux` its other outputs."""
    split = _with_aux(_lowered(fn), has_aux)
    (value, aux), (tangent, _) = transforms.jvp(split, _several(inputs), _several(v))
    return value, tangent, *aux


def _shapes(tree: Any) -> list[Any]:
    return [getattr(x, "shape", ()) for x in flatten(tree)[0]]


def _takes(fn: Function, count: int) -> bool:
    try:
        inspect.signature(getattr(fn, "construct", fn)).bind(*range(count))
    except TypeError:
        return False
    return True


def _is_cotangent(fn: Function, inputs: Any) -> bool:
    """Whether the `v` in `vjp(fn, inputs, v)` is 1.8's cotangent, and not a second input."""
    if isinstance(inputs, list | tuple) or not _takes(fn, 2):
        return True
    difference = "vjp(fn, x, y) takes y as the cotangent in 1.8, and as a second input in 2"
    return _takes(fn, 1) and release.choose(difference, True, False)


@_public
def vjp(
    fn: Function, inputs: Any, v: Any = None, *more: Any, weights: Any = None, has_aux: bool = False
) -> Any:
    """(fn(*inputs), `v` times its Jacobian). Without `v`, the second is a function of it.

    Release 2 has no `v`, and takes further inputs in its place.
    """
    if more or (v is not None and not _is_cotangent(fn, inputs)):
        inputs, v = (inputs, v, *more), None
    args, parameters = _several(inputs), parameters_in(weights)
    pullback = Pullback(_with_aux(fn, has_aux), args, {}, range(len(args)), parameters, True)
    value, aux = pullback.value

    def gradients(*cotangents: Any) -> Any:
        if (given := _shapes(cotangents)) != _shapes(value):
            raise ValueError(f"v has the shapes {given}; expected {_shapes(value)}")
        of_args, of_weights = pullback(parameters, cotangents)
        if weights is None:
            return of_args
        return of_args, of_weights[0] if isinstance(weights, Parameter) else of_weights

    return value, gradients if v is None else _bare_if_one(gradients(v)), *aux


@_public
def vmap(fn: Function, in_axes: Any = 0, out_axes: Any = 0) -> Function:
    """`fn` mapped over an axis of its arguments."""
    return lifted(transforms.vmap(_lowered(fn), in_axes, out_axes))


def _floating(name: str, values: Any) -> list[xp.Tensor]:
    for x in _several(values):
        require_tensor(name, x)
    return [x if _varies(x) else cast(x, dtypes.float32) for x in _several(values)]


def _expanded(fn: Function, points: Any, series: Any, gather: Function) -> Any:
    """fn's result, and `gather` of the list of derivatives of each of its tensors."""
    value, terms = transforms.jet(_lowered(fn), points, series)
    several = isinstance(value, list | tuple)
    return value, tuple(map(gather, terms)) if several else gather(terms)


@_public
@lifted
def jet(fn: Function, primals: Any, series: Any) -> Any:
    """fn(*primals), and its stacked derivatives along a curve with the derivatives `series`."""
    terms = [list(x) for x in _floating("series", series)]
    return _expanded(fn, _floating("primals", primals), terms, xp.stack)


@_public
@lifted
def derivative(fn: Function, primals: Any, order: int) -> Any:
    """fn(*primals), and its derivative of `order` as all the primals move together."""
    points, later = _floating("primals", primals), at_least(1, "order", order) - 1
    series = [[xp.ones_like(x), *[xp.zeros_like(x)] * later] for x in points]
    return _expanded(fn, points, series, lambda terms: terms[-1])
