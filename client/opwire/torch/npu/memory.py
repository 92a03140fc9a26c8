"""Memory figures. They are the engine's, so each call waits for this thread's queued work."""

from opwire.runtime.current import open_contexts
from opwire.torch.npu import unavailable
from opwire.torch.npu.devices import DeviceLike, context_of, require_device
from opwire.wire.units import format_bytes

__all__ = [
    "empty_cache",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_stats",
    "memory_summary",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_memory_stats",
]

__getattr__ = unavailable.lookup("torch.npu.memory")


def _figures(device: DeviceLike) -> dict[str, int]:
    return context_of(device).memory_stats()


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    """Under PyTorch's keys. A context reserves no more than it uses: the cache is the engine's."""
    figures = _figures(device)
    stats = {"allocation.all.current": figures["buffers"]}
    for kind in ("active", "allocated", "reserved"):
        stats[f"{kind}_bytes.all.current"] = figures["allocated_bytes"]
        stats[f"{kind}_bytes.all.peak"] = figures["peak_bytes"]
    return stats


def memory_allocated(device: DeviceLike = None) -> int:
    return _figures(device)["allocated_bytes"]


def max_memory_allocated(device: DeviceLike = None) -> int:
    return _figures(device)["peak_bytes"]


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    context_of(device).reset_peak_memory()


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    """Nothing to do: `memory_stats` has present and peak figures, and no running totals."""
    require_device(device)


memory_cached = memory_reserved = memory_allocated
max_memory_cached = max_memory_reserved = max_memory_allocated
reset_max_memory_cached = reset_max_memory_allocated = reset_peak_memory_stats


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """The bytes that can still be allocated, and the limit."""
    figures = _figures(device)
    return figures["free_bytes"], figures["limit_bytes"]


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    sizes = {name: size for name, size in _figures(device).items() if name.endswith("_bytes")}
    return "\n".join(f"{name:<24}{format_bytes(size)}" for name, size in sizes.items())


def empty_cache() -> None:
    """Have the engine free the tensors that are gone. It trims its own cache."""
    for context in open_contexts():
        context.memory_stats()
