"""`torch.npu.default_generators`: each device's random state, with a generator's methods."""

from collections.abc import Sequence
from typing import Any, Self

import torch

from opwire.torch.device import NAME
from opwire.torch.npu import random
from opwire.torch.npu.devices import device, device_count


class _DefaultGenerator:
    def __init__(self, index: int) -> None:
        self.device = torch.device(NAME, index)

    def manual_seed(self, seed: int) -> Self:
        with device(self.device):
            random.manual_seed(seed)
        return self

    def initial_seed(self) -> int:
        with device(self.device):
            return random.initial_seed()

    def get_state(self) -> torch.Tensor:
        return random.get_rng_state(self.device)

    def set_state(self, new_state: torch.Tensor) -> Self:
        random.set_rng_state(new_state, self.device)
        return self


class _ByDevice(Sequence[_DefaultGenerator]):
    def __len__(self) -> int:
        return device_count()

    def __getitem__(self, index: Any) -> Any:
        return tuple(map(_DefaultGenerator, range(len(self))))[index]


default_generators = _ByDevice()
