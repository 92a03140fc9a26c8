"""Cells that hold others."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from itertools import islice
from typing import Any, Self

from opwire.mindspore.nn.cell import Cell

__all__ = ["CellDict", "CellList", "SequentialCell"]


class _Container(Cell):
    def __len__(self) -> int:
        return len(self._cells)

    def _prefix(self) -> str:
        """What its parameters' names have before a child's key.

        This is MindSpore's guess, from the first two children that have parameters. Checkpoints
        hold the resulting names, so it is followed even where it is wrong.
        """
        firsts = ((key, next(cell.get_parameters(), None)) for key, cell in self._cells.items())
        paths = list(islice(((key, x.name.split(".")) for key, x in firsts if x is not None), 2))
        if not paths:
            return ""
        (key, parts), (second_key, second_parts) = paths[0], paths[-1]
        places = [n for n, part in enumerate(parts) if part == key]
        agreed = [n for n in places if paths[1:] and second_parts[n : n + 1] == [second_key]]
        place = agreed[0] if agreed else max(places, default=0)
        return "".join(f"{part}." for part in parts[:place])

    def _put(self, key: str, cell: Cell, prefix: str) -> None:
        if not isinstance(cell, Cell):
            raise TypeError(f"{self.cls_name} got a {type(cell).__name__}; expected a Cell")
        self.insert_child_to_cell(key, cell)
        if self._auto_prefix:
            cell.update_parameters_name(f"{prefix}{key}.")


class _Sequence(_Container):
    def __iter__(self) -> Iterator[Cell]:
        return iter(self._cells.values())

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return list(self)[index]
        part = SequentialCell() if isinstance(self, SequentialCell) else CellList()
        keys = list(self._cells)[index]
        part._cells.update(
            (key if isinstance(part, SequentialCell) else str(n), self._cells[key])
            for n, key in enumerate(keys)
        )
        return part

    def __setitem__(self, index: int, cell: Cell) -> None:
        self._put(list(self._cells)[index], cell, self._prefix())

    def __delitem__(self, index: int | slice) -> None:
        items = list(self._cells.items())
        del items[index]
        self._renumber(items)

    def insert(self, index: int, cell: Cell) -> None:
        items = list(self._cells.items())
        items.insert(index, ("0", cell))
        self._renumber(items)

    def _renumber(self, items: list[tuple[str, Cell]]) -> None:
        prefix = self._prefix()
        self._edit(_cells={})
        for position, (key, cell) in enumerate(items):
            self._put(str(position) if key.isdigit() else key, cell, prefix)

    def extend(self, cells: Iterable[Cell]) -> Self:
        prefix = self._prefix()
        for cell in list(cells):
            self._put(str(len(self)), cell, prefix)
        return self

    __iadd__ = extend

    def append(self, cell: Cell) -> None:
        self.extend([cell])


class CellList(_Sequence):
    def __init__(self, cells: Iterable[Cell] | None = None, auto_prefix: bool = True) -> None:
        super().__init__(auto_prefix)
        self.extend(() if cells is None else cells)


class SequentialCell(_Sequence):
    """Calls its cells in turn. They are given one by one, as a list, or as a dict with names."""

    def __init__(self, *args: Any) -> None:
        super().__init__()
        cells = args[0] if len(args) == 1 and not isinstance(args[0], Cell) else args
        for key, cell in cells.items() if isinstance(cells, Mapping) else enumerate(cells):
            self._put(str(key), cell, "")

    @property
    def cell_list(self) -> list[Cell]:
        return list(self)

    @cell_list.setter
    def cell_list(self, _: list[Cell]) -> None:
        """Programs set it after they have changed `_cells`, which it always follows."""

    def construct(self, input_data: Any) -> Any:
        for cell in self._cells.values():
            input_data = cell(input_data)
        return input_data


class CellDict(_Container, MutableMapping[str, Cell]):
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, cells: Any = (), auto_prefix: bool = True) -> None:
        super().__init__(auto_prefix)
        self.update(cells)

    def __iter__(self) -> Iterator[str]:
        return iter(self._cells)

    def __getitem__(self, key: str) -> Any:
        return self._cells[key]

    def __setitem__(self, key: str, cell: Cell) -> None:
        self._put(key, cell, self._prefix())

    def __delitem__(self, key: str) -> None:
        self._edit()
        del self._cells[key]
