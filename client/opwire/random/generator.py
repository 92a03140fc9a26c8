"""A source of random numbers that is independent of the process's own."""

from collections.abc import Callable
from typing import Any

from opwire.array_api.catalog import api
from opwire.array_api.tensor import Tensor
from opwire.random import distributions, selection
from opwire.random.keys import KeySource


def _method(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def method(self: "Generator", *args: Any, **kwargs: Any) -> Tensor:
        return function(*args, **kwargs, seed=self)

    method.__name__, method.__doc__ = function.__name__, function.__doc__
    return method


class Generator(KeySource):
    """Has the functions of `opwire.random` as methods, and may be passed to them as `seed`."""

    bernoulli = _method(distributions.bernoulli)
    exponential = _method(distributions.exponential)
    gamma = _method(distributions.gamma)
    integers = _method(distributions.integers)
    multinomial = _method(distributions.multinomial)
    normal = _method(distributions.normal)
    poisson = _method(distributions.poisson)
    rand = _method(distributions.rand)
    randint = _method(distributions.randint)
    randn = _method(distributions.randn)
    random = _method(distributions.random)
    standard_normal = _method(distributions.standard_normal)
    uniform = _method(distributions.uniform)
    categorical = _method(selection.categorical)
    choice = _method(selection.choice)
    permutation = _method(selection.permutation)


@api("random", served=False)
def default_rng(seed: int | Generator | None = None) -> Generator:
    """A new generator, or `seed` itself if it is one."""
    return seed if isinstance(seed, Generator) else Generator(seed)
