"""The vendor's names that a server could only pretend to honour.

They resolve, since programs import them and name them in annotations, and raise when called.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

_ALLOCATOR = {
    "the server allocates the memory; see memory_stats for its figures": (
        "MemPool NPUPluggableAllocator caching_allocator_alloc caching_allocator_delete "
        "change_current_allocator memory_snapshot use_mem_pool"
    )
}
_CARD = "it controls an Ascend card, and the server has none"

# By module, each reason and the names that it applies to.
_REASONS = {
    "torch.npu": {
        **_ALLOCATOR,
        "the server cannot call back into the client; wait for an Event in a thread": (
            "_launch_host_func _subscribe_report _unsubscribe_report"
        ),
        _CARD: (
            "check_uce_in_memory current_blas_handle finalize_dump get_device_limit "
            "get_stream_limit init_dump npurt reset_stream_limit restart_device set_aoe "
            "set_device_limit set_dump set_op_timeout_ms set_stream_limit stop_device stress_detect"
        ),
    },
    "torch.npu.memory": _ALLOCATOR,
    "torch_npu.utils": {
        "use torch.utils.flop_counter.FlopCounterMode": "FlopsCounter",
        "use torch.save": "save_async",
        "use torch.nn.utils.parameters_to_vector, and views of its result": (
            "get_part_combined_tensor is_combined_tensor_valid npu_combine_tensors"
        ),
        _CARD: "reset_thread_affinity set_thread_affinity",
    },
}


def lookup(module: str) -> Callable[[str], type]:
    """The `__getattr__` of one of those modules."""
    reasons = {name: why for why, names in _REASONS[module].items() for name in names.split()}

    @cache
    def find(name: str) -> type:
        if name not in reasons:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")

        def refuse(*_: Any, **__: Any) -> NoReturn:
            raise NotImplementedError(f"{module}.{name} is not offered: {reasons[name]}")

        return type(name, (), {"__new__": refuse, "__module__": module})

    return find
