"""`torch.npu.amp`: PyTorch's mixed precision, with the device filled in."""

from functools import partial
from typing import Any

import torch

from opwire.torch.device import NAME

custom_fwd = partial(torch.amp.custom_fwd, device_type=NAME)
custom_bwd = partial(torch.amp.custom_bwd, device_type=NAME)
get_autocast_dtype = partial(torch.get_autocast_dtype, NAME)
set_autocast_dtype = partial(torch.set_autocast_dtype, NAME)
is_autocast_enabled = partial(torch.is_autocast_enabled, NAME)
set_autocast_enabled = partial(torch.set_autocast_enabled, NAME)


class autocast(torch.amp.autocast):  # noqa: N801
    def __init__(
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__(NAME, dtype, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):
    """As on Ascend, once one optimiser's gradients overflow, all skip their steps until `update`.

    Without `dynamic`, the scale stays as it began. Steps that overflow are still skipped.
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        super().__init__(NAME, init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._dynamic = dynamic
        # By device, whether any optimiser has overflowed. Their states all hold this one dict.
        self._overflows: dict[torch.device, torch.Tensor] = {}

    def _unscale_grads_(self, *args: Any, **kwargs: Any) -> dict[torch.device, torch.Tensor]:
        found = super()._unscale_grads_(*args, **kwargs)
        for device, flag in found.items():
            self._overflows[device] = flag.maximum(self._overflows.get(device, flag))
        return self._overflows if found and self._dynamic else found

    def update(self, new_scale: Any = None) -> None:
        if new_scale is None and self._enabled and not self._dynamic:
            new_scale = self._check_scale_growth_tracker("update")[0].clone()
        super().update(new_scale)
        self._overflows = {}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | ({"dynamic": self._dynamic} if self._enabled else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._dynamic = state_dict.get("dynamic", self._dynamic)
