"""`mindspore.dataset`. Pipelines run on NumPy arrays, in the thread that iterates over them."""

from collections.abc import Sequence
from typing import Any

from opwire.mindspore.dataset import config as config
from opwire.mindspore.dataset.pipeline import BatchDataset as BatchDataset
from opwire.mindspore.dataset.pipeline import Dataset as Dataset
from opwire.mindspore.dataset.samplers import *
from opwire.mindspore.dataset.sources import *
from opwire.mindspore.paths import below
from opwire.mindspore.unavailable import REFUSED


def zip(datasets: Sequence[Dataset]) -> Dataset:
    return datasets[0].zip(datasets[1:])


def __getattr__(name: str) -> Any:
    return REFUSED[name] if name in REFUSED else below("dataset", name)
