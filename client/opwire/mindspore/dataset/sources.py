"""Where rows come from: Python objects, arrays, folders of images, and MNIST and CIFAR files."""

import copy
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opwire.array_api.arguments import require_choice
from opwire.mindspore.dataset.images import Decode
from opwire.mindspore.dataset.pipeline import (
    Dataset,
    Names,
    Row,
    as_row,
    listed,
    require_only_hints,
)
from opwire.mindspore.dataset.samplers import (
    DistributedSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetSampler,
)
from opwire.mindspore.dtype import dtype_to_nptype

__all__ = [
    "Cifar10Dataset", "Cifar100Dataset", "GeneratorDataset", "ImageFolderDataset", "MnistDataset",
    "NumpySlicesDataset",
]  # fmt: skip


def _chosen_sampler(shuffle: Any, sampler: Any, num_shards: Any, shard_id: Any) -> Any:
    if sampler is not None:
        if shuffle or num_shards is not None:
            raise ValueError("mindspore.dataset: got a sampler with shuffle or num_shards too")
        return copy.copy(sampler) if isinstance(sampler, Sampler) else sampler
    if (num_shards is None) != (shard_id is None):
        raise ValueError("mindspore.dataset: expected both num_shards and shard_id, or neither")
    shuffled = shuffle is None or bool(shuffle)
    if num_shards is not None:
        return DistributedSampler(num_shards, shard_id, shuffled)
    return RandomSampler() if shuffled else SequentialSampler()


class _Indexed(Dataset):
    """A source whose rows can be read in any order. By default it is shuffled."""

    def __init__(
        self,
        columns: Sequence[str],
        read: Callable[[int], Any],
        total: int,
        num_samples: int | None = None,
        shuffle: bool | None = None,
        sampler: Any = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        **hints: Any,
    ) -> None:
        require_only_hints(type(self).__name__, hints)
        order = self._order = _chosen_sampler(shuffle, sampler, num_shards, shard_id)
        self._read = read
        if isinstance(order, Sampler):
            order.dataset_size, num_samples = total, num_samples or order.num_samples
        elif isinstance(order, Iterator):
            order = self._order = list(order)
        limit = self._limit = num_samples or None

        def rows() -> Iterator[Row]:
            return (as_row(read(index), columns) for index in itertools.islice(order, limit))

        def size() -> int:
            count = order.count() if isinstance(order, Sampler) else sum(1 for _ in order)
            return min(count, limit or count)

        super().__init__(columns, rows, size)
        steady = type(order) in (SequentialSampler, SubsetSampler, list)
        self._facts["is_random"] = not steady and getattr(order, "shuffle", True)

    def split(self, sizes: Sequence[float], randomize: bool = True) -> tuple[Dataset, ...]:
        # One epoch's order, so that the parts stay apart however this source is shuffled.
        order = SequentialSampler() if type(self._order) is RandomSampler else self._order
        if order is not self._order:
            order.dataset_size = self._order.dataset_size
        self._fixed = list(itertools.islice(order, self._limit))
        return super().split(sizes, randomize)

    def _subset(self, numbers: Any) -> Dataset:
        indices = [self._fixed[number] for number in numbers]
        part = _Indexed(
            self._columns,
            lambda place: self._read(indices[place]),
            len(indices),
            shuffle=self._facts["is_random"],
        )
        part._facts = dict(self._facts)
        return part


class GeneratorDataset(_Indexed):
    """Rows from a sequence, from an iterable, or from a function that returns one."""

    def __init__(
        self,
        source: Any,
        column_names: Names | None = None,
        column_types: Sequence[Any] | None = None,
        schema: None = None,
        num_samples: int | None = None,
        num_parallel_workers: int = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        **hints: Any,
    ) -> None:
        require_only_hints("GeneratorDataset", {**hints, "schema": schema})
        if not (columns := listed(column_names)):
            raise ValueError("mindspore.dataset: GeneratorDataset needs column_names")
        self.source = source

        def typed(values: Any) -> Any:
            if column_types is not None:
                expected = [np.dtype(dtype_to_nptype(kind)) for kind in column_types]
                if (found := [x.dtype for x in as_row(values, columns)]) != expected:
                    raise TypeError(f"mindspore.dataset: got a row of {found}; expected {expected}")
            return values

        self._is_indexed = hasattr(source, "__getitem__") and hasattr(source, "__len__")
        if self._is_indexed:
            how = num_samples, shuffle, sampler, num_shards, shard_id
            super().__init__(columns, lambda index: typed(source[index]), len(source), *how)
            return
        if sampler is not None or num_shards not in (None, 1):
            raise ValueError("mindspore.dataset: to sample or shard, a source needs __getitem__")
        if isinstance(source, Generator):
            source = _Replayed(source)

        def rows() -> Iterator[Row]:
            items = source if isinstance(source, Iterable) else source()
            return (as_row(typed(x), columns) for x in itertools.islice(items, num_samples or None))

        known = hasattr(source, "__len__")
        size = (lambda: min(len(source), num_samples or len(source))) if known else None
        Dataset.__init__(self, columns, rows, size)

    def split(self, sizes: Sequence[float], randomize: bool = True) -> tuple[Dataset, ...]:
        if self._is_indexed:
            return super().split(sizes, randomize)
        return self.skip(0).split(sizes, randomize)


class _Replayed:
    """A generator runs once, and counting its rows would use them up. So they are kept."""

    def __init__(self, generator: Iterator[Any]) -> None:
        (self._start,) = itertools.tee(generator, 1)

    def __iter__(self) -> Iterator[Any]:
        return copy.copy(self._start)


class NumpySlicesDataset(_Indexed):
    """The rows of an array, or of a tuple or dict of arrays."""

    def __init__(
        self,
        data: Any,
        column_names: Names | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int = 1,
        *order: Any,
        **options: Any,
    ) -> None:
        parts = data if isinstance(data, dict | tuple) else (data,)
        named = (
            parts if isinstance(parts, dict) else {f"column_{n}": x for n, x in enumerate(parts)}
        )
        arrays = [x if isinstance(x, list) else np.asarray(x) for x in named.values()]
        if len(lengths := set(map(len, arrays))) != 1:
            raise ValueError(
                f"mindspore.dataset: the columns have {lengths} rows; expected one length"
            )
        columns = listed(column_names) or list(named)
        read = lambda index: tuple(x[index] for x in arrays)  # noqa: E731
        super().__init__(columns, read, lengths.pop(), num_samples, *order, **options)


def _folder(dataset_dir: Any) -> Path:
    if not Path(dataset_dir).is_dir():
        raise ValueError(f"mindspore.dataset: {str(dataset_dir)!r} is not a folder")
    return Path(dataset_dir)


class ImageFolderDataset(_Indexed):
    """(image, label) from a folder for each class. Classes are numbered in order of name."""

    def __init__(
        self,
        dataset_dir: Any,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        sampler: Any = None,
        extensions: Sequence[str] | None = None,
        class_indexing: dict[str, int] | None = None,
        decode: bool = False,
        *shards: Any,
        **options: Any,
    ) -> None:
        root, endings = _folder(dataset_dir), tuple(x.lower() for x in extensions or [""])
        names = sorted(path.name for path in root.iterdir() if path.is_dir())
        classes = class_indexing or {name: label for label, name in enumerate(names)}
        files = [
            (path, np.int32(classes[name]))
            for name in names
            if name in classes
            for path in sorted((root / name).iterdir())
            if path.is_file() and path.name.lower().endswith(endings) and path.name[0] != "."
        ]
        if not files:
            raise ValueError(f"mindspore.dataset: the folders in {str(root)!r} hold no images")

        def read(index: int) -> Row:
            path, label = files[index]
            data = np.fromfile(path, np.uint8)
            try:
                return Decode()(data) if decode else data, label
            except ValueError as error:
                raise ValueError(f"{error}, in {str(path)!r}") from None

        how: Any = (num_samples, shuffle, sampler, *shards)
        super().__init__(["image", "label"], read, len(files), *how, **options)
        self._facts["classes"] = classes


class _Files(_Indexed):
    """A standard set in its published binary files, read whole."""

    _COLUMNS: tuple[str, ...] = ("image", "label")
    # For "train" and "test", the pattern of the files' names.
    _PATTERNS: tuple[str, str]

    def __init__(
        self,
        dataset_dir: Any,
        usage: str | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        *order: Any,
        **options: Any,
    ) -> None:
        require_choice("usage", usage or "all", ("train", "test", "all"))
        train, test = self._PATTERNS
        patterns = {"train": [train], "test": [test]}.get(usage or "all", [test, train])
        paths = [path for x in patterns for path in sorted(_folder(dataset_dir).glob(x))]
        if not paths:
            raise ValueError(f"mindspore.dataset: {str(dataset_dir)!r} has no file {patterns}")
        images, *labels = map(np.concatenate, zip(*map(self._load, paths), strict=True))
        read = lambda index: (images[index], *(np.uint32(x[index]) for x in labels))  # noqa: E731
        super().__init__(self._COLUMNS, read, len(images), num_samples, *order, **options)

    def _load(self, path: Path) -> Sequence[Any]:
        """CIFAR's records: a byte for each label, and three planes of 32 × 32."""
        data, labels = np.fromfile(path, np.uint8), len(self._COLUMNS) - 1
        if data.size % (labels + 3072):
            raise ValueError(f"mindspore.dataset: {str(path)!r} ends in the middle of a record")
        records = data.reshape(-1, labels + 3072)
        images = records[:, labels:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return images, *records[:, :labels].T


class Cifar10Dataset(_Files):
    _PATTERNS = "data_batch_*.bin", "test_batch.bin"


class Cifar100Dataset(_Files):
    _COLUMNS = "image", "coarse_label", "fine_label"
    _PATTERNS = "train.bin", "test.bin"


def _read_idx(path: Path, rank: int) -> Any:
    data, start = np.fromfile(path, np.uint8), 4 + 4 * rank
    header = data[:start].view(">u4").tolist() if data.size >= start else [0]
    if header[0] != 0x800 + rank or data.size - start != math.prod(header[1:]):
        raise ValueError(f"mindspore.dataset: {str(path)!r} is not a whole MNIST file")
    return data[start:].reshape(header[1:])


class MnistDataset(_Files):
    _PATTERNS = "train-images?idx3-ubyte", "t10k-images?idx3-ubyte"

    def _load(self, path: Path) -> Sequence[Any]:
        partner = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
        images, labels = _read_idx(path, 3), _read_idx(partner, 1)
        if len(images) != len(labels):
            raise ValueError(f"mindspore.dataset: {path.name} and {partner.name} differ in length")
        return images[..., None], labels
