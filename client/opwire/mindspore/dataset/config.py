"""`mindspore.dataset.config`. Only the seed changes anything, since a pipeline has no workers."""

import random
from functools import partial
from typing import Any

import numpy as np

from opwire.array_api.arguments import at_least
from opwire.mindspore.functions.random import get_seed as _global_seed

_settings: dict[str, Any] = {
    "seed": None, "auto_num_workers": False, "enable_autotune": False, "enable_shared_mem": True,
    "enable_watchdog": True, "num_parallel_workers": 8, "numa_enable": False, "prefetch_size": 16,
}  # fmt: skip

for _name in list(_settings):
    globals()[f"set_{_name}"] = partial(_settings.__setitem__, _name)
    globals()[f"get_{_name}"] = partial(_settings.__getitem__, _name)


def set_seed(seed: int) -> None:
    """Make shuffles and random transforms repeatable. As in MindSpore, this seeds NumPy too."""
    _settings["seed"] = at_least(0, "mindspore.dataset.config.set_seed: seed", seed)
    random.seed(seed)
    np.random.seed(seed)


def get_seed() -> int:
    return next(x for x in (_settings["seed"], _global_seed(), 5489) if x is not None)
