"""`Dataset`: named columns, and the steps that make one dataset from another."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any, Self

import numpy as np

from opwire.array_api.arguments import at_least
from opwire.mindspore.tensors import Tensor

Row = tuple[Any, ...]
Names = str | Sequence[str]
# These tune MindSpore's workers and caches, and change no row.
_HINTS = {"cache", "max_rowsize", "num_parallel_workers", "offload", "python_multiprocessing"}


def require_only_hints(function: str, options: dict[str, Any]) -> None:
    if others := [k for k, value in options.items() if k not in _HINTS and value is not None]:
        raise TypeError(f"mindspore.dataset: {function} got {others}, which opwire does not offer")


def listed(names: Names | None) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)


def as_row(values: Any, columns: Sequence[str]) -> Row:
    """What a user's function gave, as an array of its own for each column."""
    several = isinstance(values, tuple) or (isinstance(values, list) and len(columns) > 1)
    row = tuple(values) if several else (values,)
    if len(row) != len(columns):
        raise ValueError(f"mindspore.dataset: got {len(row)} values for the columns {columns}")
    return tuple(x if isinstance(x, dict) else np.array(x) for x in row)


def chained(operations: Any, *values: Any) -> Any:
    """Pass `values` through one function, or through several in turn."""
    for operation in operations if isinstance(operations, list | tuple) else [operations]:
        result = operation(*values)
        values = result if isinstance(result, tuple) else (result,)
    return values if len(values) > 1 else values[0]


class _Epochs:
    """An iterator that starts its next epoch once it has ended."""

    def __init__(self, rows: Callable[[], Iterable[Any]], epochs: int) -> None:
        self._rows, self._left = rows, epochs
        self._epoch: Iterator[Any] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._epoch is None:
            if not self._left:
                raise RuntimeError("mindspore.dataset: this iterator has run all its num_epochs")
            self._epoch, self._left = iter(self._rows()), self._left - 1
        try:
            return next(self._epoch)
        except StopIteration:
            self._epoch = None
            raise


def _delivered(value: Any, output_numpy: bool) -> Any:
    if isinstance(value, dict):
        return {key: _delivered(np.asarray(x), output_numpy) for key, x in value.items()}
    return value if output_numpy or value.dtype.kind in "SUO" else Tensor(value)


def _stacked(name: str, values: Sequence[Any]) -> Any:
    if isinstance(values[0], dict):
        return {key: _stacked(f"{name}.{key}", [x[key] for x in values]) for key in values[0]}
    if len(shapes := {np.shape(x) for x in values}) > 1:
        raise ValueError(f"mindspore.dataset: batch got the shapes {shapes} in the column {name!r}")
    return np.stack(values)


class BatchInfo:
    def __init__(self, epoch: int, batch: int) -> None:
        self.get_epoch_num, self.get_batch_num = lambda: epoch, lambda: batch


class Dataset:
    """Rows of arrays. `rows` starts an epoch, and `size` counts one without running it."""

    def __init__(
        self,
        columns: Sequence[str],
        rows: Callable[[], Iterable[Row]],
        size: Callable[[], int] | None = None,
        parent: "Dataset | None" = None,
    ) -> None:
        if len(set(columns)) < len(columns):
            raise ValueError(f"mindspore.dataset: the columns are {columns}; expected unique names")
        self._columns, self._rows = list(columns), rows
        self._size = cache(size or (lambda: sum(1 for _ in rows())))
        self._facts: dict[str, Any] = dict(parent._facts) if parent is not None else {}

    def get_col_names(self) -> list[str]:
        return list(self._columns)

    def get_dataset_size(self) -> int:
        return self._size()

    __len__ = get_dataset_size

    def get_batch_size(self) -> int:
        return int(self._facts.get("batch_size", 1))

    def get_repeat_count(self) -> int:
        return int(self._facts.get("repeats", 1))

    def get_class_indexing(self) -> dict[str, int]:
        return dict(self._facts.get("classes", {}))

    def num_classes(self) -> int | None:
        return len(self.get_class_indexing()) or None

    def output_shapes(self) -> list[list[int]]:
        return [list(x.shape) for x in next(iter(self._rows()), ())]

    def output_types(self) -> list[Any]:
        return [x.dtype for x in next(iter(self._rows()), ())]

    def reset(self) -> None:
        """Each iterator starts afresh anyway."""

    def create_tuple_iterator(
        self,
        columns: Names | None = None,
        num_epochs: int = -1,
        output_numpy: bool = False,
        do_copy: bool = False,
    ) -> Iterator[list[Any]]:
        rows = (self if columns is None else self.project(columns))._rows
        return _Epochs(
            lambda: ([_delivered(x, output_numpy) for x in row] for row in rows()), num_epochs
        )

    def create_dict_iterator(
        self, num_epochs: int = -1, output_numpy: bool = False, do_copy: bool = False
    ) -> Iterator[dict[str, Any]]:
        rows = self.create_tuple_iterator(None, -1, output_numpy)
        return _Epochs(lambda: (dict(zip(self._columns, x, strict=True)) for x in rows), num_epochs)

    def __iter__(self) -> Iterator[list[Any]]:
        return self.create_tuple_iterator(num_epochs=1)

    def _places(self, names: Names | None) -> list[int]:
        if unknown := set(listed(names)) - set(self._columns):
            raise ValueError(f"mindspore.dataset: no column {unknown}; there are {self._columns}")
        return [self._columns.index(name) for name in listed(names)]

    def _replacing(self, inputs: list[int], outputs: list[str]) -> Callable[[Any, Any], Row]:
        """As many outputs as inputs take their places. Otherwise the outputs come first."""
        if len(inputs) == len(outputs):
            return lambda row, new: tuple(
                new[inputs.index(n)] if n in inputs else x for n, x in enumerate(row)
            )
        return lambda row, new: (*new, *(x for n, x in enumerate(row) if n not in inputs))

    def map(
        self,
        operations: Any,
        input_columns: Names | None = None,
        output_columns: Names | None = None,
        num_parallel_workers: Any = None,
        column_order: Names | None = None,
        **hints: Any,
    ) -> "Dataset":
        """Pass some columns, or the first, through functions in turn."""
        require_only_hints("map", hints)
        if not isinstance(num_parallel_workers, int | None):  # 1.8 has column_order here
            column_order = num_parallel_workers
        operations = list(operations) if isinstance(operations, list | tuple) else [operations]
        if not all(map(callable, operations)):
            raise TypeError(f"mindspore.dataset: map got {operations}; expected functions")
        inputs = self._places(input_columns) or [0]
        outputs = listed(output_columns) or [self._columns[n] for n in inputs]
        replace = self._replacing(inputs, outputs)

        def rows() -> Iterator[Row]:
            for row in self._rows():
                yield replace(row, as_row(chained(operations, *(row[n] for n in inputs)), outputs))

        mapped = Dataset(replace(self._columns, outputs), rows, self._size, self)
        return mapped if column_order is None else mapped.project(column_order)

    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        num_parallel_workers: int | None = None,
        per_batch_map: Callable[..., Any] | None = None,
        input_columns: Names | None = None,
        output_columns: Names | None = None,
        column_order: Names | None = None,
        **hints: Any,
    ) -> "Dataset":
        """Stack rows. `per_batch_map` first gets a list for each input column, and a BatchInfo."""
        require_only_hints("batch", hints)
        count, epochs = at_least(1, "batch_size", batch_size), itertools.count()
        inputs = self._places(input_columns) or list(range(len(self._columns)))
        outputs = listed(output_columns) or [self._columns[n] for n in inputs]
        replace = self._replacing(inputs, outputs)
        names = replace(self._columns, outputs)

        def rows() -> Iterator[Row]:
            source, epoch = iter(self._rows()), next(epochs)
            for number in itertools.count():
                group = list(itertools.islice(source, count))
                if len(group) < (count if drop_remainder else 1):
                    return
                columns: Any = [list(column) for column in zip(*group, strict=True)]
                if per_batch_map is not None:
                    new = per_batch_map(*(columns[n] for n in inputs), BatchInfo(epoch, number))
                    columns = replace(columns, new if isinstance(new, tuple) else (new,))
                yield tuple(itertools.starmap(_stacked, zip(names, columns, strict=True)))

        spare = 0 if drop_remainder else count - 1
        batched = BatchDataset(names, rows, lambda: (self._size() + spare) // count, self)
        batched._facts["batch_size"] = count
        return batched if column_order is None else batched.project(column_order)

    def shuffle(self, buffer_size: int) -> "Dataset":
        """Draw each row from among the next `buffer_size`."""
        at_least(2, "buffer_size", buffer_size)

        def rows() -> Iterator[Row]:
            source = iter(self._rows())
            waiting = list(itertools.islice(source, buffer_size))
            for row in source:
                place = np.random.randint(buffer_size)
                yield waiting[place]
                waiting[place] = row
            yield from (waiting[place] for place in np.random.permutation(len(waiting)))

        shuffled = Dataset(self._columns, rows, self._size, self)
        shuffled._facts["is_random"] = True
        return shuffled

    def repeat(self, count: int | None = None) -> "Dataset":
        """`count` epochs as one, or without end."""
        times = -1 if count in (None, -1) else at_least(1, "count", count)

        def rows() -> Iterator[Row]:
            for _ in range(times) if times > 0 else itertools.count():
                yield from self._rows()

        # MindSpore gives one epoch's size for a dataset without end.
        repeated = Dataset(self._columns, rows, lambda: self._size() * abs(times), self)
        repeated._facts["repeats"] = times
        return repeated

    def _window(self, start: int, stop: int | None) -> "Dataset":
        def size() -> int:
            endless = self.get_repeat_count() < 0 and stop is not None
            return len(range(stop if endless else self._size())[start:stop])  # type: ignore[arg-type]

        window = Dataset(
            self._columns, lambda: itertools.islice(self._rows(), start, stop), size, self
        )
        if stop is not None:
            window._facts["repeats"] = abs(self.get_repeat_count())
        return window

    def take(self, count: int = -1) -> "Dataset":
        return self._window(0, None if count == -1 else at_least(1, "count", count))

    def skip(self, count: int) -> "Dataset":
        return self._window(at_least(0, "count", count), None)

    def filter(
        self, predicate: Callable[..., Any], input_columns: Names | None = None, **hints: Any
    ) -> "Dataset":
        require_only_hints("filter", hints)
        inputs = self._places(input_columns) or range(len(self._columns))

        def rows() -> Iterator[Row]:
            return (row for row in self._rows() if predicate(*(row[n] for n in inputs)))

        return Dataset(self._columns, rows, None, self)

    def project(self, columns: Names) -> "Dataset":
        kept = self._places(columns)

        def rows() -> Iterator[Row]:
            return (tuple(row[n] for n in kept) for row in self._rows())

        return Dataset(listed(columns), rows, self._size, self)

    def rename(self, input_columns: Names, output_columns: Names) -> "Dataset":
        names = dict(zip(self._places(input_columns), listed(output_columns), strict=True))
        renamed = [names.get(n, name) for n, name in enumerate(self._columns)]
        return Dataset(renamed, self._rows, self._size, self)

    def _with(self, others: Any) -> "list[Dataset]":
        return [self, *([others] if isinstance(others, Dataset) else others)]

    def concat(self, datasets: Any) -> "Dataset":
        parts = self._with(datasets)
        if any(part._columns != self._columns for part in parts):
            raise ValueError(
                f"mindspore.dataset: concat expected the columns {self._columns} in all"
            )

        def rows() -> Iterator[Row]:
            return (row for part in parts for row in part._rows())

        return Dataset(self._columns, rows, lambda: sum(map(len, parts)), self)

    __add__ = concat

    def zip(self, datasets: Any) -> "Dataset":
        parts = self._with(datasets)

        def rows() -> Iterator[Row]:
            return (sum(each, ()) for each in zip(*(x._rows() for x in parts), strict=False))

        names = [name for part in parts for name in part._columns]
        return Dataset(names, rows, lambda: min(map(len, parts)), self)

    def apply(self, apply_func: Callable[["Dataset"], "Dataset"]) -> "Dataset":
        return apply_func(self)

    def split(self, sizes: Sequence[float], randomize: bool = True) -> "tuple[Dataset, ...]":
        """Parts with no row in common, of so many rows or such shares."""
        total = len(self)
        shares = any(isinstance(size, float) for size in sizes)
        counts = [round(size * total) if shares else int(size) for size in sizes]
        if shares and np.isclose(sum(sizes), 1):
            counts[0] += total - sum(counts)
        if sum(counts) != total or min(counts) < 1:
            raise ValueError(f"mindspore.dataset: sizes is {sizes}; expected parts of {total} rows")
        order = np.random.permutation(total) if randomize else np.arange(total)
        return tuple(map(self._subset, np.split(order, np.cumsum(counts)[:-1])))

    def _subset(self, numbers: Any) -> "Dataset":
        if self._facts.get("is_random"):
            raise ValueError(
                "mindspore.dataset: the parts of a split would overlap, since this dataset is "
                "shuffled anew in each epoch; split its source, or pass shuffle=False"
            )
        wanted = set(numbers.tolist())

        def rows() -> Iterator[Row]:
            return (row for number, row in enumerate(self._rows()) if number in wanted)

        return Dataset(self._columns, rows, partial(len, wanted), self)


class BatchDataset(Dataset):
    """What `batch` returns."""
