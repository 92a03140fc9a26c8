"""MindSpore's global settings. Only the mode changes anything here: the server decides the rest."""

from typing import Any

from opwire.array_api.arguments import require_choice

GRAPH_MODE, PYNATIVE_MODE = 0, 1


class ParallelMode:
    STAND_ALONE, DATA_PARALLEL, HYBRID_PARALLEL = "stand_alone", "data_parallel", "hybrid_parallel"
    SEMI_AUTO_PARALLEL, AUTO_PARALLEL = "semi_auto_parallel", "auto_parallel"
    MODE_LIST = (STAND_ALONE, DATA_PARALLEL, HYBRID_PARALLEL, SEMI_AUTO_PARALLEL, AUTO_PARALLEL)


_settings: dict[str, Any] = {
    "mode": PYNATIVE_MODE, "device_target": "CPU", "device_id": 0, "enable_ge": False,
    "enable_graph_kernel": False, "max_call_depth": 1000, "save_graphs": 0,
}  # fmt: skip
_ALONE: dict[str, Any] = {
    "parallel_mode": ParallelMode.STAND_ALONE, "device_num": 1, "global_rank": 0,
    "all_reduce_fusion_config": [], "enable_parallel_optimizer": False, "full_batch": False,
    "gradient_fp32_sync": True, "gradients_mean": False, "parameter_broadcast": False,
    "pipeline_stages": 1,
}  # fmt: skip
_parallel = dict(_ALONE)


def set_context(**settings: Any) -> None:
    if settings.get("mode", GRAPH_MODE) not in (GRAPH_MODE, PYNATIVE_MODE):
        raise ValueError(
            f"mindspore.set_context: mode is {settings['mode']!r}; "
            "expected GRAPH_MODE or PYNATIVE_MODE"
        )
    target = settings.get("device_target", "CPU")
    require_choice("mindspore.set_context: device_target", target, ("CPU", "GPU", "Ascend"))
    _settings.update(settings)


def set_device(device_target: str, device_id: int | None = None) -> None:
    set_context(device_target=device_target, device_id=device_id or 0)


def _looked_up(function: str, settings: dict[str, Any], key: str) -> Any:
    if key not in settings:
        raise ValueError(f"mindspore.{function}: {key!r} is not set; try {list(settings)}")
    return settings[key]


def get_context(attr_key: str) -> Any:
    return _looked_up("get_context", _settings, attr_key)


def set_auto_parallel_context(**settings: Any) -> None:
    """Takes what describes one device, alone or with data parallelism."""
    offered = {
        "parallel_mode": (ParallelMode.STAND_ALONE, ParallelMode.DATA_PARALLEL),
        "device_num": (1,), "global_rank": (0,), "pipeline_stages": (1,),
    }  # fmt: skip
    for key, values in offered.items():
        if settings.get(key, values[0]) not in values:
            raise NotImplementedError(
                f"mindspore.set_auto_parallel_context: {key} is {settings[key]!r}; expected one "
                f"of {list(values)}, since opwire runs a MindSpore program on one device"
            )
    _parallel.update(settings)


def get_auto_parallel_context(attr_key: str) -> Any:
    return _looked_up("get_auto_parallel_context", _parallel, attr_key)


def set_ps_context(enable_ps: bool = False, **settings: Any) -> None:
    if enable_ps:
        raise NotImplementedError("mindspore.set_ps_context: opwire has no parameter servers")


def reset_auto_parallel_context() -> None:
    _parallel.clear()
    _parallel.update(_ALONE)
