"""The random state, which is that of `opwire.random`. All devices draw from it in turn."""

import struct
from collections.abc import Iterable

import torch

from opwire.random import keys
from opwire.torch.npu.devices import DeviceLike, device_count, require_device

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]

# The seed, and the number of draws since it was set.
_STATE = struct.Struct("<QQ")


def manual_seed(seed: int) -> None:
    keys.seed(int(seed) % 2**64)


def seed() -> None:
    keys.seed()


manual_seed_all, seed_all = manual_seed, seed


def initial_seed() -> int:
    return keys.get_state().seed


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    require_device(device)
    return torch.tensor(list(_STATE.pack(*keys.get_state())), dtype=torch.uint8, device="cpu")


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    require_device(device)
    if new_state.dtype is not torch.uint8 or new_state.shape != (_STATE.size,):
        raise RuntimeError(
            f"set_rng_state: new_state is {new_state.dtype} of shape {tuple(new_state.shape)}; "
            f"expected the {_STATE.size} bytes that get_rng_state returned"
        )
    keys.set_state(_STATE.unpack(bytes(new_state.tolist())))


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state() for _ in range(device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for state in new_states:
        set_rng_state(state)
