"""Loads the C kernels for the best instruction set that this CPU has, and fills in their plans."""

import importlib
import os
import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire_kernels.arrays import Array
from opwire_kernels.host import usable_cpus
from opwire_kernels.table import note_table

_cpu = importlib.import_module("opwire_kernels.cpu._detect")
SUPPORTED: list[str] = _cpu.supported.split()
INSTRUCTION_SET = os.environ.get("OPWIRE_INSTRUCTION_SET") or SUPPORTED[-1]
if INSTRUCTION_SET not in SUPPORTED:
    raise ValueError(
        f"OPWIRE_INSTRUCTION_SET is {INSTRUCTION_SET!r}; this CPU runs {', '.join(SUPPORTED)}"
    )
THREADS = usable_cpus()

_module = importlib.import_module(f"opwire_kernels.cpu._{INSTRUCTION_SET}")
_module.set_threads(THREADS)
ufunc_loop = _module.ufunc_loop
abandon = _module.abandon
Routine, Tape, link, last_uses = _module.Routine, _module.Tape, _module.link, _module.last_uses
KERNELS: dict[str, str] = _module.plan_fields()
OPS: dict[str, int] = _module.op_addresses()


class Constants:
    """The integers that a C file lists in `EXPORT(group, ...)`, as attributes."""

    def __init__(self, group: str) -> None:
        names, values = _module.exported(group)
        vars(self).update(zip(re.findall(r"\w+", names), memoryview(values).cast("q"), strict=True))

    def __getattr__(self, name: str) -> int:
        raise AttributeError(f"the C does not export {name}; rebuild it after a change")

    def of(self, word: str) -> int:
        """The member of an enum that stands for a word, such as a dtype's name."""
        number: int = getattr(self, word.upper())
        return number


NEST, TILE = Constants("nest"), Constants("tile")
LANES, NEST_RANK, NEST_OPERANDS = NEST.LANES, NEST.NEST_RANK, NEST.NEST_OPERANDS
MULTIPLIES_PAIRS = bool(TILE.HAS_PAIRS and _cpu.multiplies_pairs)
MULTIPLIES_QUADS = bool(TILE.HAS_QUADS and _cpu.multiplies_quads)
# The C types that a plan's fields may have, besides pointers.
_FIELD_TYPES: dict[str, Any] = {
    "int64_t": np.int64,
    "double": np.float64,
    "window_axis": (np.int64, 7),
    "nest": (np.int64, 2 + NEST_RANK + NEST_RANK * NEST_OPERANDS + NEST_OPERANDS),
    "fused_ops": (np.uintp, Constants("fused_ops").FUSED_ARRAYS + 1),
}

# Roughly how many elements one core gets through in the time that it takes to hand over a task.
GRAIN = 16384
# And in a tenth of a second or less. A task that may be longer has to poll for cancellation.
LONGEST_TASK = 2**25


class FusedOps(NamedTuple):
    """The value of a plan's field of that type: see csrc/fused_ops.h."""

    table: Array
    # How many arrays a launch gives it.
    arrays: int
    # Its work for each element.
    cost: int
    # What it works in, as the kernel that runs it must.
    precision: DType = dtypes.float32


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def share(items: int, cost: int = 1, multiple: int = 1) -> tuple[int, int]:
    """How many of `items`, each as costly as `cost` elements, make a task; and how many tasks."""
    tasks = max(1, min(items * cost // (2 * GRAIN), 8 * THREADS), items * cost // LONGEST_TASK)
    chunk = ceil_div(ceil_div(items, tasks), multiple) * multiple
    return chunk, ceil_div(items, chunk)


def launch(kernel: str, tasks: int, cost: int, /, **fields: Any) -> Callable[..., Any]:
    """A callable that runs `kernel` on arrays, which fill the leading fields left out here.

    `cost` is the work in elements. The GIL is kept only for work too brief to be worth releasing.
    The callable returns True if the kernel calls `pool_fail`.
    """
    plan = np.zeros((), _plan_type(KERNELS[kernel]))
    names = plan.dtype.names or ()
    arrays = len(names) - len(fields)
    if set(names[arrays:]) != set(fields):
        raise TypeError(f"{kernel} has the fields {names}, and was given {tuple(fields)}")
    tables, rest, rest_at = [], 0, 0
    for name, value in fields.items():
        if isinstance(value, FusedOps):
            tables.append(value.table)
            plan[name][-1] = value.table.ctypes.data
            rest, rest_at = value.arrays, (plan[name].ctypes.data - plan.ctypes.data) // 8
        elif plan.dtype[name] == np.uintp:
            tables.append(value)
            plan[name] = value.ctypes.data
        else:
            plan[name] = value
    note_table(sum(table.nbytes for table in tables))
    brief = tasks == 1 and cost < GRAIN
    run: Callable[..., Any] = _module.Launch(
        kernel, plan.tobytes(), tables, arrays + rest, arrays, rest_at, tasks, brief
    )
    return run


def checked(run: Callable[..., object], explain: Callable[..., object]) -> Callable[..., None]:
    """`run`, a launch. If its kernel fails, `explain` gets the same arrays, and raises."""

    def run_or_explain(*arrays: Array, **named: object) -> None:
        if run(*arrays, **named):
            explain(*arrays, **named)
            raise IndexError("an index changed while it was being read")

    return run_or_explain


@cache
def _plan_type(declarations: str) -> np.dtype[Any]:
    """The layout of a C struct whose fields all take a multiple of 8 bytes."""
    return np.dtype(
        [
            (name, np.uintp if star else _FIELD_TYPES[kind])
            for kind, names in re.findall(r"(?:const )?(\w+) ([^;]+);", declarations)
            for star, name in re.findall(r"(\*?)\s*(\w+)", names)
        ]
    )
