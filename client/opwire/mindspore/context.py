"""MindSpore's global settings. They are remembered, and change nothing: the server decides."""

from typing import Any

from opwire.array_api.arguments import require_choice

GRAPH_MODE, PYNATIVE_MODE = 0, 1

_settings: dict[str, Any] = {"mode": PYNATIVE_MODE, "device_target": "CPU", "device_id": 0}


def set_context(**settings: Any) -> None:
    if settings.get("mode", GRAPH_MODE) not in (GRAPH_MODE, PYNATIVE_MODE):
        raise ValueError(
            f"mindspore.set_context: mode is {settings['mode']!r}; "
            "expected GRAPH_MODE or PYNATIVE_MODE"
        )
    target = settings.get("device_target", "CPU")
    require_choice("mindspore.set_context: device_target", target, ("CPU", "GPU", "Ascend"))
    _settings.update(settings)


def get_context(attr_key: str) -> Any:
    if attr_key not in _settings:
        raise ValueError(f"mindspore.get_context: {attr_key!r} is not set; try {list(_settings)}")
    return _settings[attr_key]
