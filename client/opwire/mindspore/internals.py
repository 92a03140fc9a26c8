"""Small parts of MindSpore that programs import: its logger, its runtime, and private helpers."""

import logging
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import opwire.array_api as xp
from opwire.mindspore.context import (
    get_auto_parallel_context,
    set_auto_parallel_context,
    set_context,
)
from opwire.mindspore.functions.random import set_seed
from opwire.mindspore.tensors import Tensor, without_gradient

# mindspore.log
_logger = logging.getLogger("mindspore")
debug, info, warning = _logger.debug, _logger.info, _logger.warning
error, critical = _logger.error, _logger.critical

manual_seed = set_seed


def synchronize() -> None:
    """Wait for all queued work."""
    xp.zeros(()).device.synchronize()


# mindspore.parallel._utils
_get_device_num = partial(get_auto_parallel_context, "device_num")
_get_global_rank = partial(get_auto_parallel_context, "global_rank")
_get_gradients_mean = partial(get_auto_parallel_context, "gradients_mean")
_get_parallel_mode = partial(get_auto_parallel_context, "parallel_mode")
_get_enable_parallel_optimizer = partial(get_auto_parallel_context, "enable_parallel_optimizer")


def auto_parallel_context() -> SimpleNamespace:
    def set_fusion(indices: list[int], group: str = "") -> None:
        set_auto_parallel_context(all_reduce_fusion_config=indices)

    return SimpleNamespace(
        get_device_num=_get_device_num,
        get_parallel_mode=_get_parallel_mode,
        set_all_reduce_fusion_split_indices=set_fusion,
    )


def _get_cache_prim(kind: Callable[..., Any]) -> Callable[..., Any]:
    """Primitives are cheap to make here."""
    return kind


no_grad = _no_grad = without_gradient


def mutable(input_data: Any, dynamic_len: bool = False) -> Any:
    """Compiled code follows any change of an argument, marked or not."""
    return input_data


def set_deterministic(deterministic: bool) -> None:
    set_context(deterministic="ON" if deterministic else "OFF")


def from_numpy(array: Any) -> Tensor:
    return Tensor(array)


def is_tensor(obj: Any) -> bool:
    return isinstance(obj, Tensor)
