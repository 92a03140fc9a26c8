"""Sets transformers' switch by which `generate` compiles its decoding step for a static cache.

transformers does that by itself only on the devices that it lists.
"""

import copy
import logging
from types import ModuleType
from typing import Any

import torch

from opwire.torch.device import NAME

# Dynamo would fix the cache's length at first, and compile everything again for the next length.
_CACHE = r"L\['kwargs'\]\['(cache|past_key_values)'\]"
_LENGTHS = (
    rf"{_CACHE}.*\.layers\[\d+\]\.(keys|values)$:2",
    rf"{_CACHE}.*\.layers\[\d+\]\.max_cache_len$",
    r"L\['kwargs'\]\['(decoder_)?attention_mask'\](\['\w+'\])?$:3",
)


class _CompileConfig:
    """`GenerationConfig.compile_config`, with the switch on in a call that runs on the device."""

    def __init__(self, default: type) -> None:
        self._default = default
        self._was_given = False

    def __set__(self, config: object, value: Any) -> None:
        self._was_given |= value is not None
        vars(config)["compile_config"] = value

    def __get__(self, config: object, _: type | None = None) -> Any:
        fields = {} if config is None else vars(config)
        given = fields.get("compile_config")
        # `generate` works on a copy, in which it puts the special tokens as tensors.
        on_device = any(torch.is_tensor(x) and x.device.type == NAME for x in fields.values())
        if on_device and not getattr(given, "_compile_all_devices", False):
            given = fields["compile_config"] = copy.copy(given) or self._default()
            given._compile_all_devices = True
            _make_lengths_dynamic()
        return given

    def filter(self, record: logging.LogRecord) -> bool:
        """With any other cache, transformers warns that the config which was set goes unused."""
        return self._was_given or not str(record.msg).startswith("You have set `compile_config`")


def _make_lengths_dynamic() -> None:
    settings: Any = torch.compiler.config
    sources = dict.fromkeys([*settings.dynamic_sources.split(","), *_LENGTHS])
    settings.dynamic_sources = ",".join(filter(None, sources))


def switch_on(configuration: ModuleType) -> None:
    if hasattr(default := getattr(configuration, "CompileConfig", None), "_compile_all_devices"):
        switch = configuration.GenerationConfig.compile_config = _CompileConfig(default)  # type: ignore[arg-type]
        logging.getLogger("transformers.generation.utils").addFilter(switch)
