"""Hands the back end and its kernels to PyTorch."""

import warnings
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from opwire.array_api import recording
from opwire.array_api.tensor import Tensor
from opwire.runtime.devices import has_device
from opwire.torch.device import NAME
from opwire.torch.distributed.collectives import OPERATORS
from opwire.torch.distributed.peers import Peers
from opwire.torch.distributed.work import Lines, Work
from opwire.torch.frames import never_compiled
from opwire.torch.placement import mixed_devices
from opwire.torch.tensors import to_opwire

BACKEND = "hccl"
# By their numbers in C++, which are all that a kernel is told.
_REDUCTIONS = {x.value: name for name, x in dist.ReduceOp.RedOpType.__members__.items()}


class _Group:
    patch: Callable[[], object]

    def __init__(self, group: Any) -> None:
        # The back end "gloo" is registered for the CPU only, whose own collectives use it too.
        self.shares_gloo = torch.device(NAME) not in group._device_types
        self.peers = Peers(group._get_backend(torch.device("cpu" if self.shares_gloo else NAME)))
        self.lines = Lines()
        self.patch()


_groups: WeakKeyDictionary[Any, _Group] = WeakKeyDictionary()


@cache
def register(patch: Callable[[], object]) -> torch.library.Library:
    """`patch` is called before each group's first collective."""
    _Group.patch = staticmethod(patch)
    dist.Backend.register_backend(BACKEND, _open_gloo, devices=[NAME])
    library: Any = torch.library.Library("c10d", "IMPL")  # type: ignore[no-untyped-call]
    # PyTorch's own kernels for this device would hand its tensors straight to Gloo.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        for name, function in OPERATORS.items():
            if op := getattr(getattr(torch.ops.c10d, name, None), "default", None):
                library.impl(op, partial(_kernel, op._schema, function), "PrivateUse1")
    return library  # type: ignore[no-any-return]


def _open_gloo(store: Any, rank: int, size: int, timeout: Any) -> Any:
    has_device(size - 1)  # which tells a spawned rank, even the first, that there are several
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def as_default(register_backend: Callable[..., None]) -> Callable[..., None]:
    """Unless "hccl" alone was named, PyTorch gives a group a default back end that it lacks."""

    @wraps(register_backend)
    def call(
        group: Any, device: torch.device, backend_type: Any, *args: Any, **kwargs: Any
    ) -> None:
        register_backend(group, device, backend_type, *args, **kwargs)
        if device.type == NAME:
            group._set_default_backend(backend_type)

    return call


@never_compiled
def _kernel(schema: Any, function: Callable[..., None], /, *args: Any) -> Any:
    """Queue `function`, which is given the arguments before the group and the options after it."""
    if recording.thread.recorder is not None:
        raise recording.UnreadableError(
            f"{schema.name} waits for other ranks, and cannot be captured; call it outside"
        )
    names = [x.name for x in schema.arguments]
    place = names.index("process_group")
    operands, options = args[:place], dict(zip(names[place:], args[place:], strict=False))
    key = dist.ProcessGroup.unbox(options.pop("process_group"))
    group = _groups.get(key) or _groups.setdefault(key, _Group(key))

    tensors = tree_leaves(operands)
    if others := [x.device for x in tensors if x.device != tensors[0].device]:
        raise mixed_devices(tensors[0].device, others[0])
    lowered = tree_map_only(torch.Tensor, _lowered, operands)
    if "reduce_op" in options:
        options["reduce_op"] = _REDUCTIONS[options["reduce_op"].op()]

    # Collectives run in the order of their calls, and so do the messages of one peer and tag.
    line = (schema.name, *options.values()) if "tag" in options else None
    must_wait = not options.pop("async_op", True) or (group.shares_gloo and line is None)
    work = Work(tree_leaves(operands[0]))
    call = partial(function, group.peers, *lowered, **options)
    group.lines.run(line, tree_leaves(lowered)[0].device, call, work)
    if must_wait:
        work.wait()
    return work.for_pytorch() if len(schema.returns) == 1 else (operands[0], work.for_pytorch())


def _lowered(x: torch.Tensor) -> Tensor:
    if x.is_conj() or x.is_neg():
        raise RuntimeError("a collective was given a lazy conjugate; pass x.resolve_conj()")
    return to_opwire(x)
