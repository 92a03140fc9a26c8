"""Runs an operator that the device lacks on the client's CPU, as torch_npu does."""

import os
import warnings
from collections import Counter
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from opwire.array_api import recording
from opwire.torch.aten.table import Operator
from opwire.torch.device import NAME

# The vendor's setting. With the value 1, a missing operator is always an error.
STRICT = "TORCH_NPU_FALLBACK_CPU_DISABLE"

_announced: set[str] = set()


class NeedsCpuError(NotImplementedError):
    """A program is being recorded, and its replays could not run this operator."""


def run_on_cpu(op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    _require_allowed(op)
    _announce(op)
    leaves = tree_leaves((args, kwargs))
    targets = _written(op, args, kwargs)
    copies = _copies({id(x): x for x in leaves if _is_on_device(x) and torch.is_tensor(x)}, targets)
    places = [getattr(x, "device", x) for x in leaves if _is_on_device(x)]

    def moved(x: Any) -> Any:
        return copies.get(id(x), torch.device("cpu")) if _is_on_device(x) else x

    results = op(*tree_map(moved, args), **tree_map(moved, kwargs))
    written = {id(moved(x)): x for x in targets}
    for x in written.values():
        if _is_on_device(x):
            if x.shape != moved(x).shape:
                x.resize_(moved(x).shape)
            x.detach().copy_(moved(x))

    def returned(x: Any) -> Any:
        if id(x) in written:
            return written[id(x)]
        return x.to(places[0] if places else NAME) if torch.is_tensor(x) else x

    return tree_map(returned, results)


def _copies(tensors: dict[int, Any], targets: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Operands that share memory with a target do so on the CPU too, and so see its writes."""
    users = Counter(x.untyped_storage() for x in tensors.values())
    shared = {x.untyped_storage() for x in targets if x.numel() and users[x.untyped_storage()] > 1}
    storages = {storage: storage.cpu() for storage in shared}  # type: ignore[no-untyped-call]

    def copy(x: torch.Tensor) -> torch.Tensor:
        if (storage := storages.get(x.untyped_storage())) is None or x.is_conj() or x.is_neg():
            return x.detach().cpu()
        blank = torch.empty(0, dtype=x.dtype, device="cpu")
        return blank.set_(storage, x.storage_offset(), x.shape, x.stride())

    return {key: copy(x) for key, x in tensors.items()}


def _is_on_device(x: Any) -> bool:
    place = x.device if isinstance(x, torch.Tensor) else x
    return isinstance(place, torch.device) and place.type == NAME


def _written(op: Operator, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    arguments = op._schema.arguments
    given = dict(zip((x.name for x in arguments), args, strict=False)) | kwargs
    targets = tree_leaves([given.get(x.name) for x in arguments if x.is_write])
    return list(filter(torch.is_tensor, targets))


def _require_allowed(op: Operator) -> None:
    lack = f"the operator {op} is not implemented for the {NAME} device"
    # A copy cannot stand for a view.
    if op.is_view or torch.Tag.inplace_view in op.tags:
        raise NotImplementedError(f"{lack}; move its operands to the CPU to run it there")
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU"):
        raise NotImplementedError(f"{lack}, nor for the CPU")
    if os.environ.get(STRICT) == "1":
        raise NotImplementedError(f"{lack}, and {STRICT}=1 forbids running it on the CPU")
    if recording.thread.recorder is not None:
        raise NeedsCpuError(
            f"{lack}, and a captured program cannot run it on the CPU; call it outside the capture"
        )


def _announce(op: Operator) -> None:
    if (name := op._schema.name) not in _announced:
        warnings.warn(
            f"the operator {name} is not implemented for the {NAME} device, so it will fall back "
            f"to run on the CPU, with its operands copied there and back; set {STRICT}=1 to make "
            "this an error",
            stacklevel=1,
        )
        _announced.add(name)
