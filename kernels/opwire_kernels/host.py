"""How much of the machine this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUP_ROOT, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# What OpenBLAS's wheels, NumPy's and SciPy's too, are built for. Each thread may be calling one.
_MOST_THREADS = 64


def _cgroup_limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these limit files, for this process's group and each one above it.

    In version 2 the controller is "". A container may see its own group as the root.
    """
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller not in controllers.split(","):
                continue
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                files = [_CGROUP_ROOT / controller / group / name for name in names]
                with suppress(OSError, ValueError):  # absent in the root group; "max" if unlimited
                    yield [int(word) for file in files for word in file.read_text().split()]


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [
        *_cgroup_limits("", "cpu.max"),
        *_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    quotas = (math.ceil(quota / period) for quota, period in limits if quota > 0)
    # For a scheduler, such as Ray, that reserves cores and does not enforce it.
    given = os.environ.get("OPWIRE_THREADS") or str(cpus or 1)
    if not given.isdecimal() or int(given) < 1:
        raise ValueError(f"OPWIRE_THREADS is {given!r}; expected a whole number from 1 up")
    return min([cpus or 1, int(given), _MOST_THREADS, *quotas])


def usable_memory() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = [*_cgroup_limits("", "memory.max"), *_cgroup_limits("memory", "memory.limit_in_bytes")]
    return min([physical, *(limit for (limit,) in limits)])
