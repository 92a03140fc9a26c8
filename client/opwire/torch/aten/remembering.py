"""Recognises a call that a kernel has had before, and queues its template in place of running it.

So what a kernel queues may depend only on its arguments' layouts and numbers, the default dtype
and the gradient mode. One that reads a value or draws random numbers is simply run each time.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import get_default_dtype, is_grad_enabled

from opwire.array_api.recording import thread
from opwire.runtime.context import Context
from opwire.runtime.current import current_device, device_context
from opwire.torch.aten.table import Function
from opwire.torch.aten.templates import Template
from opwire.torch.device import NAME
from opwire.torch.frames import never_compiled
from opwire.torch.tensors import PLAIN_TYPES, layout_check

# A context that has this many entries forgets them all.
MOST_ENTRIES = 8192
# Recording costs as much as about three runs.
_RUNS_BEFORE_RECORDING = 2
_MOST_ITEMS = 32

# Equal values of these types are interchangeable, and equal no value of another one.
_OPTIONS = frozenset((type(None), str, torch.dtype, torch.layout, torch.memory_format))
_INTEGERS = frozenset((int,))


def remembering(function: Function, *, calls_torch: bool = True) -> Function:
    """`function`, of PyTorch's tensors. If it `calls_torch`, autocast can change what it does."""

    @never_compiled
    def call(*args: Any, **kwargs: Any) -> Any:
        key: list[Any] = [function, get_default_dtype(), is_grad_enabled()]
        tensors: list[Any] = []
        if kwargs:
            key += kwargs
        values = (*args, *kwargs.values()) if kwargs else args
        if thread.recorder is not None or not _describe(values, key, tensors):
            return function(*args, **kwargs)
        slots, context = [], None
        held: list[int | None] = []
        for x in tensors:
            buffer: Any = getattr(x.untyped_storage(), "opwire_buffer", False)
            if buffer is None:
                key += (x.untyped_storage().nbytes(), x.storage_offset())
                held.append(None)
                own = device_context(x.get_device())
            elif buffer and buffer.traced is None and type(buffer.handle) is int:
                key += (buffer.layout, x.storage_offset())
                held.append(buffer.handle)
                own = buffer.context
            else:
                return function(*args, **kwargs)
            if own is not context:
                if context is not None:
                    return function(*args, **kwargs)
                context = own
            slots.append(buffer)
        if context is None:
            return function(*args, **kwargs)
        # The key lacks the tensors' own layouts, which are slow to get. Nearly always, they are
        # those of the last call that had this key.
        latest = context.remembered.get(found := tuple(key))
        if latest is not None and latest[0](*tensors):
            template = latest[1]
        elif (calls_torch and torch.is_autocast_enabled(NAME)) or not (
            template := _find(context, found, tensors, args, kwargs)
        ):
            return function(*args, **kwargs)
        if template.target is None:
            return template.replay(context, tensors, slots, held)
        result = template.write(context, tensors, slots, held)
        return function(*args, **kwargs) if result is NotImplemented else result

    return call


def _describe(values: Iterable[Any], key: list[Any], tensors: list[Any]) -> bool:
    """Put the tensors in one list and all else in the key. False if something fits neither."""
    for x in values:
        kind = type(x)
        if kind in PLAIN_TYPES:
            tensors.append(x)
            key.append(...)
        elif kind is int or kind is bool:
            key += (kind, x)
        elif kind is float:
            key += (kind, x or str(x))  # -0.0 equals 0.0
        elif kind in _OPTIONS:
            key.append(x)
        elif kind is torch.device:
            key += (x, current_device() if x.index is None else None)
        elif kind is not list or len(x) > _MOST_ITEMS:
            return False
        elif _INTEGERS.issuperset(map(type, x)):
            key.append(tuple(x))
        else:
            key += (kind, len(x))
            if not _describe(x, key, tensors):
                return False
    return True


def _find(
    context: Context, key: tuple[Any, ...], tensors: list[torch.Tensor], args: Any, kwargs: Any
) -> Template | None:
    entries = context.remembered
    if len(entries) >= MOST_ENTRIES:
        entries.clear()
    whole_key = (key, *[(x.dtype, x.shape, x.stride()) for x in tensors])
    # A count of runs, a template, or None if the call cannot have one.
    entry = entries.get(whole_key, 0)
    if type(entry) is int and entry < _RUNS_BEFORE_RECORDING:
        entries[whole_key] = entry + 1
        return None
    if entry is None or any(x.is_conj() or x.is_neg() for x in tensors):
        return None
    if type(entry) is int:
        try:
            entry = entries[whole_key] = Template(key[0], args, kwargs, context)
        except Exception:  # Nothing has run. A real error comes again when the call does.
            entries[whole_key] = None
            return None
    entries[key] = (layout_check(tensors), entry)
    return entry  # type: ignore[no-any-return]
