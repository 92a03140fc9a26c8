"""`mindspore.common.initializer`. Values are drawn on the server, from seeds that NumPy gives."""

import math
from collections.abc import Callable
from numbers import Number
from typing import Any

import numpy as np

import opwire.array_api as xp
from opwire import prims, random
from opwire.array_api.arguments import integers, require_choice
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast
from opwire.mindspore.dtype import Type, element_of, float32
from opwire.mindspore.tensors import Tensor
from opwire.nn import init as drawn
from opwire.prims import dtypes
from opwire.prims.layout import Shape
from opwire.wire.pieces import Array

_BY_NAME: dict[str, type["Initializer"]] = {}
_calculate_gain = drawn.calculate_gain


def _register(*aliases: str) -> Callable[[Any], Any]:
    """Let `initializer` take a class by its name in any case, or by one of these."""

    def register(cls: Any) -> Any:
        for name in (cls.__name__.lower(), *aliases):
            _BY_NAME.setdefault(name, cls)
        return cls

    return register


def _assignment(arr: Array, num: Any) -> Array:
    arr[...] = num
    return arr


def _calculate_fan_in_and_fan_out(shape: Shape) -> tuple[int, int]:
    if len(shape) < 2:
        raise ValueError(f"this initializer needs two axes or more, and the shape is {shape}")
    window = math.prod(shape[2:])
    return shape[1] * window, shape[0] * window


def _calculate_correct_fan(shape: Shape, mode: str) -> int:
    require_choice("mode", mode.lower(), ("fan_in", "fan_out"))
    return _calculate_fan_in_and_fan_out(shape)[mode.lower() == "fan_out"]


class Initializer:
    """A subclass of the user's fills a NumPy array in `_initialize`."""

    seed: int | None = None

    def __init__(self, **kwargs: Any) -> None:
        self._kwargs = kwargs
        vars(self).update(kwargs)

    def __call__(self, arr: Array) -> Any:
        return self._initialize(arr)

    def _initialize(self, arr: Array) -> Any:
        _assignment(arr, self._values(arr.shape).numpy())

    def _values(self, shape: Shape) -> xp.Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define _initialize")

    def _next_seed(self) -> int:
        return int(np.random.randint(2**63, dtype=np.int64)) if self.seed is None else self.seed

    def _normal(self, shape: Shape, sigma: float, mean: float = 0) -> xp.Tensor:
        return random.normal(mean, sigma, shape, dtype=dtypes.float32, seed=self._next_seed())

    def _uniform(self, shape: Shape, low: float, high: float) -> xp.Tensor:
        return random.uniform(low, high, shape, dtype=dtypes.float32, seed=self._next_seed())


@_register()
class Constant(Initializer):
    value: Any

    def __init__(self, value: Any) -> None:
        super().__init__(value=value)

    def _values(self, shape: Shape) -> xp.Tensor:
        return xp.broadcast_to(xp.asarray(np.asarray(self.value)), shape)


@_register("zeros")
class Zero(Constant):
    def __init__(self) -> None:
        super().__init__(0)


@_register("ones")
class One(Constant):
    def __init__(self) -> None:
        super().__init__(1)


@_register()
class Uniform(Initializer):
    def __init__(self, scale: float = 0.07) -> None:
        self.scale = scale

    def _values(self, shape: Shape) -> xp.Tensor:
        return self._uniform(shape, -abs(self.scale), abs(self.scale))


@_register()
class Normal(Initializer):
    def __init__(self, sigma: float = 0.01, mean: float = 0.0) -> None:
        self.sigma, self.mean = sigma, mean

    def _values(self, shape: Shape) -> xp.Tensor:
        return self._normal(shape, self.sigma, self.mean)


@_register()
class TruncatedNormal(Initializer):
    """`a` and `b` bound the values themselves, whatever `sigma` is."""

    def __init__(
        self, sigma: float = 0.01, mean: float = 0.0, a: float = -2.0, b: float = 2.0
    ) -> None:
        self.sigma, self.mean, self.a, self.b = sigma, mean, a, b

    def _values(self, shape: Shape) -> xp.Tensor:
        width = self.sigma * math.sqrt(2)
        low, high = (math.erf((x - self.mean) / width) if width else 0 for x in (self.a, self.b))
        # The inverse is infinite at ±1, which float32 can reach.
        levels = xp.clip(self._uniform(shape, low, high), -1 + 2**-24, 1 - 2**-24)
        return xp.clip(bind(prims.erfinv, levels) * width + self.mean, self.a, self.b)


class _Scaled(Initializer):
    """Values of mean zero, whose deviation depends on the shape."""

    _is_uniform = False

    def _deviation(self, shape: Shape) -> float:
        raise NotImplementedError

    def _values(self, shape: Shape) -> xp.Tensor:
        sigma = self._deviation(shape)
        if self._is_uniform:
            return self._uniform(shape, -math.sqrt(3) * sigma, math.sqrt(3) * sigma)
        return self._normal(shape, sigma)


class _Xavier(_Scaled):
    def __init__(self, gain: float = 1) -> None:
        self.gain = gain

    def _deviation(self, shape: Shape) -> float:
        return self.gain * math.sqrt(2 / sum(_calculate_fan_in_and_fan_out(shape)))


class _He(_Scaled):
    def __init__(
        self, negative_slope: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
    ) -> None:
        self.negative_slope, self.mode, self.nonlinearity = negative_slope, mode, nonlinearity

    def _deviation(self, shape: Shape) -> float:
        gain = _calculate_gain(self.nonlinearity, self.negative_slope)
        return gain / math.sqrt(_calculate_correct_fan(shape, self.mode))


@_register("xavier_normal")
class XavierNormal(_Xavier):
    pass


@_register("xavier_uniform")
class XavierUniform(_Xavier):
    _is_uniform = True


@_register("he_normal")
class HeNormal(_He):
    pass


@_register("he_uniform")
class HeUniform(_He):
    _is_uniform = True


@_register()
class VarianceScaling(_Scaled):
    def __init__(
        self, scale: float = 1.0, mode: str = "fan_in", distribution: str = "truncated_normal"
    ) -> None:
        require_choice("VarianceScaling: mode", mode, ("fan_in", "fan_out", "fan_avg"))
        kinds = ("uniform", "truncated_normal", "untruncated_normal")
        require_choice("VarianceScaling: distribution", distribution, kinds)
        self.scale, self.mode, self.distribution = scale, mode, distribution
        # MindSpore's "truncated_normal" draws uniform values too.
        self._is_uniform = distribution != "untruncated_normal"

    def _deviation(self, shape: Shape) -> float:
        fan_in, fan_out = _calculate_fan_in_and_fan_out(shape)
        fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
        return math.sqrt(self.scale / max(fans[self.mode], 1))


@_register()
class Orthogonal(Initializer):
    def __init__(self, gain: float = 1.0) -> None:
        self.gain = gain

    def _values(self, shape: Shape) -> xp.Tensor:
        return drawn.orthogonal(shape, self.gain, seed=self._next_seed())


@_register()
class Identity(Initializer):
    def _values(self, shape: Shape) -> xp.Tensor:
        if len(shape) != 2:
            raise ValueError(f"Identity needs two axes, and the shape is {shape}")
        return xp.eye(*shape)


@_register()
class Sparse(Initializer):
    def __init__(self, sparsity: float, sigma: float = 0.01) -> None:
        self.sparsity, self.sigma = sparsity, sigma

    def _values(self, shape: Shape) -> xp.Tensor:
        rows, _ = shape
        ranks = xp.argsort(self._uniform(shape, 0, 1), axis=0)
        return xp.where(ranks < math.ceil(self.sparsity * rows), 0, self._normal(shape, self.sigma))


@_register()
class Dirac(Initializer):
    def __init__(self, groups: int = 1) -> None:
        self.groups = groups

    def _initialize(self, arr: Array) -> None:
        outputs, inputs, *window = arr.shape
        arr[...] = 0
        centres = arr[(..., *(n // 2 for n in window))]
        centres[...] = np.tile(np.eye(outputs // self.groups, inputs), (self.groups, 1))


def initializer(init: Any, shape: Any = None, dtype: Type = float32) -> Tensor:
    """A tensor of `shape`, from an `Initializer`, its name, a number, or a tensor of that shape."""
    extents = None if shape is None else integers("initializer: shape", shape)
    if isinstance(init, Tensor | np.ndarray):
        if extents not in (None, init.shape):
            raise ValueError(f"initializer: init has shape {init.shape}; expected {extents}")
        return init if isinstance(init, Tensor) else Tensor(init, dtype)
    if isinstance(init, str):
        require_choice("initializer: init", init.lower(), list(_BY_NAME))
        init = _BY_NAME[init.lower()]()
    elif isinstance(init, Number):
        init = Constant(init)
    if not isinstance(init, Initializer) or extents is None:
        raise TypeError(
            f"initializer: init is a {type(init).__name__} and shape is {shape}; expected a shape "
            "with an Initializer, its name or a number, or else a Tensor"
        )
    element, kind = element_of(dtype), type(init)
    if (kind._initialize, kind.__call__) == (Initializer._initialize, Initializer.__call__):
        values = init._values(extents)
        fresh = values.layout.contiguous and values.buffer.writable
        return Tensor.from_opwire(cast(values, element) if fresh else values.astype(element))
    init(array := np.zeros(extents, element))
    return Tensor(array)
