"""The operator table. Each module in cases/ has a list `CASES`, and shared tests check them all."""

import importlib
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import opwire
from opwire import bfloat16, complex64, complex128, float16, float32, float64, int32, int64, uint8
from opwire.array_api.catalog import served_functions
from opwire.prims import dtypes as kinds

FLOATS = (float32, float64, float16, bfloat16)
INEXACT = (*FLOATS, complex64, complex128)
INTEGERS = (int64, int32, uint8)

# The error allowed, as a fraction of an element's size plus the result's typical size.
TOLERANCES = {
    float16: 2e-3,
    bfloat16: 1.6e-2,
    float32: 1e-5,
    complex64: 1e-5,
    float64: 1e-12,
    complex128: 1e-12,
}


@dataclass(frozen=True)
class Input:
    """A tensor argument: `make(rng, dtype)`. It has the dtype under test, or its own."""

    make: Callable
    dtype: np.dtype | None = None

    def array(self, rng, dtype):
        dtype = dtype if self.dtype is None else self.dtype
        with np.errstate(all="ignore"):
            return np.asarray(self.make(rng, dtype)).astype(dtype)


def normal(*shape, dtype=None):
    def make(rng, dtype):
        if dtype not in kinds.INEXACT:
            return rng.integers(
                -9 if dtype in kinds.SIGNED else 0, 2 if dtype.kind == "b" else 10, shape
            )
        real, imaginary = rng.standard_normal((2, *shape))
        return real + 1j * imaginary if dtype in kinds.COMPLEX else real

    return Input(make, dtype)


def uniform(low, high, *shape, dtype=None):
    return Input(lambda rng, _: rng.uniform(low, high, shape), dtype)


def indices(extent, *shape, dtype=int64):
    return Input(lambda rng, _: rng.integers(0, extent, shape), dtype)


def values(data, dtype=None):
    return Input(lambda *_: data, dtype)


class Sample:
    """The arguments of one call. Inputs may sit inside lists and tuples."""

    def __init__(self, *args, **kwargs):
        self.args, self.kwargs = args, kwargs

    def arrays(self, dtype):
        """(args, kwargs) with each Input made into a NumPy array, the same on every call."""
        rng = np.random.default_rng(zlib.crc32(dtype.name.encode()))
        return convert((self.args, self.kwargs), Input, lambda x: x.array(rng, dtype))


@dataclass(frozen=True)
class Raises:
    error: type[Exception]
    message: str
    sample: Sample
    dtype: np.dtype = float32


@dataclass(frozen=True)
class OpCase:
    """A public function and an oracle that shares no code with it.

    The oracle gets floating-point arrays widened to 64 bits. Its floating-point results stand for
    ones of the dtype under test, or of `result_dtype(dtype)`; other dtypes must match exactly.
    """

    function: Callable
    reference: Callable
    # Generic points, at which derivatives are checked too; then ties, infinities and empty inputs.
    samples: list[Sample]
    edges: list[Sample] = field(default_factory=list)
    errors: list[Raises] = field(default_factory=list)
    dtypes: tuple = FLOATS
    result_dtype: Callable | None = None
    # A multiple of the usual tolerance, and the reason for it.
    looser: tuple[float, str] = (1, "")
    # The reason why `grad` or `vmap` does not apply, where one does not.
    no_grad: str = ""
    no_vmap: str = ""
    label: str = ""

    @property
    def name(self):
        """The name under which servers offer the function, if they do."""
        return next((name for name, f in served_functions().items() if f is self.function), None)

    @property
    def id(self):
        return "-".join(filter(None, (self.name or self.function.__name__, self.label)))


def convert(tree, kind, function):
    if isinstance(tree, dict):
        return {name: convert(value, kind, function) for name, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(convert(item, kind, function) for item in tree)
    return function(tree) if isinstance(tree, kind) else tree


def leaves(result):
    if isinstance(result, tuple | list):
        return [leaf for item in result for leaf in leaves(item)]
    return [result]


def widened(array):
    if array.dtype in kinds.INEXACT:
        return array.astype(complex128 if array.dtype in kinds.COMPLEX else float64)
    return array.copy()


def through_torch(function):
    """An oracle from a PyTorch function."""

    def reference(*args, **kwargs):
        import torch  # noqa: PLC0415

        args, kwargs = convert((args, kwargs), np.ndarray, torch.tensor)
        return [x.numpy(force=True) for x in leaves(function(*args, **kwargs))]

    reference.torch_function = function  # for timing it without the conversions
    return reference


def expected_results(case, sample, dtype):
    args, kwargs = convert(sample.arrays(dtype), np.ndarray, widened)
    with np.errstate(all="ignore"):
        results = leaves(case.reference(*args, **kwargs))
        stands_for = case.result_dtype(dtype) if case.result_dtype else dtype
        return [_narrowed(np.asarray(result), np.dtype(stands_for)) for result in results]


def _narrowed(array, dtype):
    if dtype not in kinds.INEXACT or array.dtype not in (float64, complex128):
        return array
    if array.dtype == complex128:
        return array.astype(kinds.promote_types(dtype, complex64))
    return array.astype(kinds.real_part(dtype))


def assert_matches(got, expected, looseness=1):
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if expected.dtype not in TOLERANCES:
        np.testing.assert_array_equal(got, expected)
        return
    tolerance = TOLERANCES[expected.dtype] * looseness
    got, expected = widened(got), widened(expected)
    finite = np.abs(expected[np.isfinite(expected)])
    typical = np.median(finite) if finite.size else 0
    np.testing.assert_allclose(got, expected, tolerance, tolerance * typical)


def call(case, sample, dtype, make_tensor=opwire.asarray):
    args, kwargs = convert(sample.arrays(dtype), np.ndarray, make_tensor)
    return leaves(case.function(*args, **kwargs))


def all_cases():
    folder = Path(__file__).with_name("cases")
    paths = (path.relative_to(folder).with_suffix("") for path in sorted(folder.rglob("*.py")))
    modules = (".".join([__package__, "cases", *path.parts]) for path in paths)
    return [case for module in modules for case in importlib.import_module(module).CASES]
