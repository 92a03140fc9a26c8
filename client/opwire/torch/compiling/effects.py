"""Keeps a recording from doing anything that its replays would not."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from opwire.torch.compiling.operands import UnrecordableError, modes
from opwire.torch.device import NAME

_DEVICES = (NAME, "cpu")
_functorch: Any = torch._C._functorch


def _autocast_depth() -> int:
    """PyTorch forgets the weights that it has cast on the CPU only when this comes back to 0."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


@contextmanager
def without_side_effects(inputs: Sequence[torch.Tensor], others: Sequence[Any]) -> Iterator[None]:
    """Refuse, and undo, whatever the code does that is not the device's work."""
    on_the_cpu = [x for x in others if isinstance(x, torch.Tensor) and x.is_cpu]

    def facts() -> dict[str, Any]:
        return {
            "changes the shape or history of an input": [
                (x.data_ptr(), x.shape, x.stride(), x.requires_grad, x.grad is None) for x in inputs
            ],
            "writes to a tensor on the CPU": [(x._version, repr(x.item())) for x in on_the_cpu],
            "draws random numbers on the CPU": torch.get_rng_state().numpy().tobytes(),
            "leaves gradients or autocast switched": modes(),
        }

    before, drawn = facts(), torch.get_rng_state()
    autocast = {x: (torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in _DEVICES}
    caching, depth = torch.is_autocast_cache_enabled(), _autocast_depth()
    transforms = _functorch.get_dynamic_layer_stack_depth()
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
            after = facts()
    finally:
        torch.set_rng_state(drawn)
        # An error inside a graph's `vmap` or `autocast` block skips its exit.
        _functorch.pop_dynamic_layer_stack_and_undo_to_depth(transforms)
        for device, (enabled, dtype) in autocast.items():
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(caching)
        for _ in range(_autocast_depth() - depth):
            torch.autocast_decrement_nesting()
    for effect, fact in before.items():
        if after[effect] != fact:
            raise UnrecordableError(f"the code {effect}")
