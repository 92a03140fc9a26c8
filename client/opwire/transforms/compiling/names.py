"""The names that a function's code uses, read from its bytecode."""

import dis
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import takewhile
from types import CodeType
from typing import NamedTuple

_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
_LOADS_CELL = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE")
_READS_ATTRIBUTES = ("vars", "__dict__", "asdict", "astuple", "attrgetter", "methodcaller")
_GROWS = ("append", "extend", "add")
_MEASURES = ("shape", "ndim", "size", "dtype")


class Names(NamedTuple):
    """Each maps a name to whether it is read. If not, it is only updated, as in `calls += 1`."""

    globals: dict[str, bool]
    cells: dict[str, bool]
    attributes: dict[str, bool]
    # The modules that it imports.
    imports: set[str]
    # The names of which it reads more than `len(x)`, `x.shape` and the like.
    opened: set[str]
    # Whether it may read attributes that it does not spell out.
    computes_attributes: bool


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """With those of the functions, classes and comprehensions inside it."""
    names, computes = Names({}, {}, {}, set(), set(), False), False
    tables = dict.fromkeys(_LOADS_GLOBAL, names.globals) | dict.fromkeys(_LOADS_CELL, names.cells)
    tables |= dict.fromkeys(_LOADS_ATTRIBUTE, names.attributes)
    for part in _nested(code):
        steps = [x for x in dis.get_instructions(part) if x.opname != "EXTENDED_ARG"]
        # The loads that lead to an assignment's target begin in the source where the target does.
        targets = {_start(x) for x in steps if x.opname in _STORES}
        targets |= _growing(steps)
        targets.discard(None)
        asks_by_name = not {"getattr", "hasattr"}.isdisjoint(part.co_names)
        for place, step in enumerate(steps):
            name = step.argval
            if (table := tables.get(step.opname)) is not None:
                table[name] = table.get(name, False) or _start(step) not in targets
                if not _is_measured(steps, place):
                    names.opened.add(name)
                computes |= name in _READS_ATTRIBUTES
                computes |= name == "getattr" and not _gets_one_name(steps[place:])
            elif step.opname == "IMPORT_NAME":
                names.imports.add(name)
            elif step.opname == "LOAD_CONST" and type(name) is str and asks_by_name:
                names.attributes[name] = True
                names.opened.add(name)
    return names._replace(computes_attributes=computes)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _start(step: dis.Instruction) -> tuple[int | None, int] | None:
    at = step.positions
    return None if at is None or at.col_offset is None else (at.lineno, at.col_offset)


def _growing(steps: Sequence[dis.Instruction]) -> set[tuple[int | None, int] | None]:
    """Where statements such as `log.append(x)` begin."""
    methods = {_start(x) for x in steps if x.opname in _LOADS_ATTRIBUTE and x.argval in _GROWS}
    return methods & {_start(x) for x in steps if x.opname.startswith("CALL")}


def _is_measured(steps: Sequence[dis.Instruction], place: int) -> bool:
    """Whether what this step loads is only asked for its size, as in `a.b.shape` or `len(a.b)`."""
    following = steps[place + 1]
    if following.is_jump_target:  # so it may follow other steps too
        return False
    if following.opname == "LOAD_ATTR":
        return following.argval in _MEASURES
    while steps[place].opname == "LOAD_ATTR":
        place -= 1
    callee = steps[place - 1]
    is_len = callee.opname == "LOAD_GLOBAL" and callee.argrepr in ("NULL + len", "len + NULL")
    return is_len and following.opname in ("PRECALL", "CALL") and following.arg == 1


def _gets_one_name(steps: Sequence[dis.Instruction]) -> bool:
    """Whether the call of `getattr` that these begin is as plain as `getattr(a.b, "c", d)`."""
    loads = list(takewhile(lambda x: x.opname.startswith(("LOAD_", "PUSH_NULL")), steps))
    return "CALL" in steps[len(loads)].opname and any(
        x.opname == "LOAD_CONST" and type(x.argval) is str for x in loads
    )
