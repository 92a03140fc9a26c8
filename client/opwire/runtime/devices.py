"""How many numbered devices a process has, and where in a list of nodes each one goes."""

import multiprocessing
import os

# PyTorch keeps a device's number in a signed byte.
MOST_DEVICES = 128


class _Named:
    """Without a setting, a child process has as many devices as it has named."""

    count = 1


def device_count() -> int:
    """OPWIRE_DEVICES, or else one for each of torchrun's ranks on this machine, or else one."""
    return _setting() or _Named.count


def has_device(index: int) -> bool:
    """`torch.multiprocessing.spawn` tells no rank how many there are, so each may name its own."""
    if _Named.count <= index < MOST_DEVICES and multiprocessing.parent_process() is not None:
        _Named.count = index + 1
    return 0 <= index < device_count()


def place_of(index: int) -> int | None:
    """The device's position among all those of its job, or None if it is the only one."""
    if device_count() == 1 and os.environ.get("WORLD_SIZE", "1") == "1":
        return None
    return int(os.environ.get("RANK", "0")) - int(os.environ.get("LOCAL_RANK", "0")) + index


def _setting() -> int | None:
    for name in ("OPWIRE_DEVICES", "LOCAL_WORLD_SIZE"):
        if text := os.environ.get(name):
            if not (text.strip().isdecimal() and 1 <= int(text) <= MOST_DEVICES):
                raise ValueError(f"{name} is {text!r}; expected a number from 1 to {MOST_DEVICES}")
            return int(text)
    return None
