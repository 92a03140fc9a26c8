"""Samplers: the order in which a source's rows are read."""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import Any

import numpy as np

from opwire.array_api.arguments import at_least
from opwire.mindspore.dataset import config

__all__ = [
    "DistributedSampler", "RandomSampler", "Sampler", "SequentialSampler", "Shuffle",
    "SubsetRandomSampler", "SubsetSampler", "WeightedRandomSampler",
]  # fmt: skip


class Shuffle(StrEnum):
    """How to shuffle a set of files. Any of these shuffles a source's rows."""

    GLOBAL = "global"
    FILES = "files"
    INFILE = "infile"


class Sampler:
    """A subclass defines `__iter__`, which may read `dataset_size`."""

    dataset_size = 0
    num_samples: int | None = None

    def __init__(self, num_samples: int | None = None) -> None:
        self.num_samples = num_samples and at_least(0, "num_samples", num_samples)

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError(f"{type(self).__name__} has no __iter__")

    def count(self) -> int:
        """How many indices an epoch has, before `num_samples` limits them."""
        return len(self) if hasattr(self, "__len__") else sum(1 for _ in self)


class SequentialSampler(Sampler):
    def __init__(self, start_index: int | None = None, num_samples: int | None = None) -> None:
        super().__init__(num_samples)
        self.start_index = at_least(0, "start_index", start_index or 0)

    def __iter__(self) -> Iterator[Any]:
        return iter(range(self.start_index, self.dataset_size))


class RandomSampler(Sampler):
    def __init__(self, replacement: bool = False, num_samples: int | None = None) -> None:
        super().__init__(num_samples)
        self.replacement = replacement

    def __len__(self) -> int:
        return self.dataset_size

    def __iter__(self) -> Iterator[Any]:
        return map(int, np.random.choice(len(self), len(self), self.replacement))


class SubsetSampler(Sampler):
    def __init__(self, indices: Sequence[int], num_samples: int | None = None) -> None:
        super().__init__(num_samples)
        self.indices = [at_least(0, "an index", index) for index in indices]

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.indices)


class SubsetRandomSampler(SubsetSampler):
    def __iter__(self) -> Iterator[Any]:
        return map(int, np.random.permutation(self.indices))


class WeightedRandomSampler(Sampler):
    def __init__(
        self, weights: Sequence[float], num_samples: int | None = None, replacement: bool = True
    ) -> None:
        super().__init__(num_samples)
        self.shares, self.replacement = np.divide(weights, np.sum(weights)), replacement

    def __len__(self) -> int:
        most = self.dataset_size if self.replacement else int(np.count_nonzero(self.shares))
        return min(self.num_samples or most, most)

    def __iter__(self) -> Iterator[Any]:
        drawn = np.random.choice(len(self.shares), len(self), self.replacement, self.shares)
        return map(int, drawn)


class DistributedSampler(Sampler):
    """Every `num_shards`-th row. The order wraps round, so that all shards are equally long."""

    def __init__(
        self,
        num_shards: int,
        shard_id: int,
        shuffle: bool = True,
        num_samples: int | None = None,
        offset: int = -1,
    ) -> None:
        super().__init__(num_samples)
        if offset != -1:
            raise ValueError(f"offset is {offset}; opwire offers only -1")
        if not 0 <= shard_id < num_shards:
            raise ValueError(f"shard_id is {shard_id}; expected 0 to {num_shards - 1}")
        self.num_shards, self.shard_id, self.shuffle, self._epoch = num_shards, shard_id, shuffle, 0

    def __len__(self) -> int:
        return (self.dataset_size + self.num_shards - 1) // self.num_shards

    def __iter__(self) -> Iterator[Any]:
        order = np.arange(self.dataset_size)
        if self.shuffle:
            # Each shard must arrive at the same order, in whatever process it is.
            np.random.default_rng([config.get_seed(), self._epoch]).shuffle(order)
            self._epoch += 1
        places = self.shard_id + self.num_shards * np.arange(len(self))
        return map(int, order.take(places, mode="wrap"))
