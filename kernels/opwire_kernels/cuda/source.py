"""Writes a kernel's source round expressions on named operands, and launches it.

The source depends on dtypes and on which strides are 0 or 1, and never on extents. So a new shape
seldom needs a new compilation.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, NamedTuple, TypeAlias

import cupy
import numpy as np

from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, Shape, merge_axes, strided
from opwire_kernels.cuda.recipes import Declined, Recipe, View
from opwire_kernels.cuda.streams import CudaStream, raising_memory_error

# A product and a sum round apart, so that a fused chain has the bits of its single calls.
_OPTIONS = ("--std=c++17", "--fmad=false")
# Every card takes this many 8-byte parameters.
_MOST_PARAMETERS = 500
# Room is left for the threads of the last block, which count past the end.
_INT_REACH = 2**31 - 2**24


class Address(NamedTuple):
    """A pointer to the view's element. Nothing is read, so it may lie outside."""

    view: View


class Counter(NamedTuple):
    """An operand whose value is `start` plus each index times its stride."""

    layout: Layout
    start: int = 0


# A view stands for its element, widened. Each broadcasts to the shape that is looped over.
Operand: TypeAlias = View | Address | Counter | int | float
Operands: TypeAlias = Mapping[str, Operand]
# Where to store the value of an expression.
Results: TypeAlias = Sequence[tuple[View, str]]


def counter(shape: Sequence[int], steps: Mapping[int, int], start: int = 0) -> Counter:
    """`steps` has the strides that are not 0, by axis."""
    strides = tuple(steps.get(axis, 0) for axis in range(len(shape)))
    return Counter(strided(dtypes.int64, tuple(shape), strides), start)


def c_type(dtype: DType) -> str:
    return "bool8" if dtype is dtypes.bool_ else _NAMES[dtype]


_NAMES = {dtype: name for name, dtype in dtypes.BY_NAME.items()}


def mentioned(operands: Operands, texts: Iterable[str]) -> dict[str, Operand]:
    names = set(re.findall(r"\w+", " ".join(texts)))
    return {name: operand for name, operand in operands.items() if name in names}


class Source:
    """One kernel. Besides its operands, its text may use `real`, `fault` and `op`."""

    def __init__(self, shape: Shape, operands: Operands, results: Results, real: DType) -> None:
        self._shape = shape
        self._numbers: list[Any] = []
        self._views: list[View] = []
        self._parameters: list[str] = []
        self._layouts: dict[str, Layout] = {}
        self._constants = [f"typedef {c_type(real)} real;"]
        self.operands = operands
        self.results = {f"result{number}": result for number, result in enumerate(results)}
        for name, operand in operands.items():
            self._declare(name, operand)
        for name, (view, _) in self.results.items():
            self._declare(name, view)
        reach = max(max(x.size, x.highest, -x.lowest) for x in self._layouts.values())
        self._index = "int" if reach < _INT_REACH else "int64"

    def number(self, value: int) -> str:
        """An expression for a number that may differ from plan to plan."""
        self._numbers.append(value)
        return f"(index)numbers.at[{len(self._numbers) - 1}]"

    def locate(self, item: str, axes: Sequence[int], suffix: str, base: str = "") -> str:
        """Declares `<operand>_<suffix>`: how far on its element number `item` along `axes` lies."""
        extents = [self._shape[axis] for axis in axes]
        strides = ([x.strides[axis] for axis in axes] for x in self._layouts.values())
        loops = merge_axes(extents, *strides)[::-1]
        lines, rest = [], item
        for level, (extent, _) in enumerate(loops):
            if level + 1 == len(loops):
                lines.append(f"const index {suffix}{level} = {rest};")
                break
            size, magic, shift = map(self.number, (extent, *_division(extent)))
            lines.append(
                f"const index {suffix}_rest{level} = quotient({rest}, {size}, {magic}, {shift});"
            )
            lines.append(f"const index {suffix}{level} = {rest} - {suffix}_rest{level} * {size};")
            rest = f"{suffix}_rest{level}"
        sums: dict[Shape, str] = {}
        for position, name in enumerate(self._layouts):
            steps = tuple(loop[position] for _, loop in loops)
            if steps not in sums:
                sums[steps] = " + ".join(
                    f"{suffix}{level}" + ("" if step == 1 else f" * {self.number(step)}")
                    for level, step in enumerate(steps)
                    if step
                )
            start = f"{name}_{base} + " if base else ""
            lines.append(f"const index {name}_{suffix} = {start}{sums[steps] or 0};")
        return "\n".join(lines)

    def values(self, loaded: str = "{0}_data[{0}_at]") -> str:
        """Declares each operand under its own name, once it has been located as `at`."""
        forms = {
            View: f"const auto {{0}} = widen({loaded});",
            Address: "auto *const {0} = {0}_data + {0}_at;",
            Counter: "const int64 {0} = {0}_start + {0}_at;",
        }
        return "\n".join(
            forms[type(operand)].format(name)
            for name, operand in self.operands.items()
            if type(operand) in forms
        )

    def stores(self, names: Iterable[str]) -> str:
        return "\n".join(f"assign({x}_data[{x}_at], {self.results[x][1]});" for x in names)

    def launch(
        self, recipe: Recipe, body: str, grid: tuple[int, ...], threads: int, header: str = ""
    ) -> None:
        """`header` names a file in include/ that the body needs."""
        if len(self._views) + len(self._numbers) > _MOST_PARAMETERS or grid[0] >= 2**31:
            raise Declined
        numbers = np.array(self._numbers or [0], np.int64)
        parameters = ", ".join([*self._parameters, "Numbers numbers", "Fault *fault", "int64 op"])
        text = "\n".join(
            [
                f"typedef {self._index} index;",
                f"struct Numbers {{ int64 at[{len(numbers)}]; }};",
                f'extern "C" __global__ void __launch_bounds__({max(threads, 256)})',
                f"opwire_kernel({parameters}) {{",
                *self._constants,
                body,
                "}",
            ]
        )
        kernel = _Kernel(header, text, grid, threads, numbers)
        recipe.add(kernel, *self._views)
        recipe.loads.append(kernel.load)

    def _declare(self, name: str, operand: Operand) -> None:
        if isinstance(operand, Counter):
            self._declare(f"{name}_start", operand.start)
            self._layouts[name] = operand.layout.broadcast(self._shape)
        elif isinstance(operand, View | Address):
            view = operand.view if isinstance(operand, Address) else operand
            self._views.append(view)
            self._parameters.append(f"{c_type(view.dtype)} *{name}_data")
            self._layouts[name] = view.layout.broadcast(self._shape)
        else:
            field = f"numbers.at[{len(self._numbers)}]"
            if isinstance(operand, float):
                self._numbers.append(np.float64(operand).view(np.int64))
                self._constants.append(f"const real {name} = __longlong_as_double({field});")
            else:
                self._numbers.append(operand)
                self._constants.append(f"const int64 {name} = {field};")


def _division(divisor: int) -> tuple[int, int]:
    """The factor and the shift that divide a number under 2**31 by multiplying."""
    shift = (divisor - 1).bit_length()
    return (2**32 * (2**shift - divisor) // divisor + 1) % 2**32, shift


class _Kernel:
    """Compiled before its first launch, since plans are made on a thread that must not wait."""

    def __init__(
        self, header: str, text: str, grid: tuple[int, ...], threads: int, numbers: Any
    ) -> None:
        self._source = (header, text)
        self._grid, self._block = grid, (threads,)
        # CuPy passes an array of one element by value.
        self._numbers = numbers.view(f"V{numbers.nbytes}")
        self._function: Any = None

    def load(self, stream: CudaStream) -> None:
        if self._function is None:
            self._function = _compiled(stream.streams.index, *self._source)

    def __call__(self, stream: CudaStream, *addresses: int) -> None:
        arguments = (*addresses, self._numbers, stream.fault.address, stream.op)
        self._function(self._grid, self._block, arguments, 0, stream.raw)


@cache
def _header(name: str) -> str:
    return (files(__package__) / "include" / name).read_text() if name else ""


@lru_cache(maxsize=4096)
@raising_memory_error()
def _compiled(_card: int, header: str, text: str) -> Any:
    # CuPy's `RawKernel` would compile it to flush subnormal numbers to zero.
    whole = "\n".join([_header("base.cuh"), _header(header), text])
    binary, _ = cupy.cuda.compiler.compile_using_nvrtc(whole, _OPTIONS, cache_in_memory=True)
    module = cupy.cuda.Module()
    module.load(binary)
    return module.get_function("opwire_kernel")
