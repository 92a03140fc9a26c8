"""How much of the machine this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")


def _cgroup_limits(name: str) -> Iterator[list[int]]:
    """The numbers in a cgroup v2 limit file, for this process's group and each one above it."""
    with suppress(OSError, IndexError):
        own = Path(Path("/proc/self/cgroup").read_text().split("0::/")[1].strip())
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # absent in the root group; "max" if unlimited
                yield [int(word) for word in (_CGROUP_ROOT / group / name).read_text().split()]


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = (math.ceil(quota / period) for quota, period in _cgroup_limits("cpu.max"))
    # For a scheduler, such as Ray, that reserves cores and does not enforce it.
    given = os.environ.get("OPWIRE_THREADS") or str(cpus or 1)
    if not given.isdecimal() or int(given) < 1:
        raise ValueError(f"OPWIRE_THREADS is {given!r}; expected a whole number from 1 up")
    return min([cpus or 1, int(given), *quotas])


def usable_memory() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(limit for (limit,) in _cgroup_limits("memory.max"))])
