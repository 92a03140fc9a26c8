"""Pinned memory for DDP's C++ code, which wants some to tell the others of unused parameters.

It makes each `empty_like` on the CPU a few microseconds slower, so only ranks get it.
"""

import warnings
from functools import cache, partial
from typing import Any

import torch

from opwire.torch import facilities
from opwire.torch.frames import never_compiled
from opwire.torch.tensors import CPU_KEYS


@cache
def allow_pinning() -> torch.library.Library:
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    usual = torch.library.get_kernel("aten::empty_strided", "CPU")
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        library.impl("empty_strided", partial(_empty_strided, usual), "CPU")
    library.impl("is_pinned", facilities.is_pinned, "CPU")
    return library  # type: ignore[no-any-return]


@never_compiled
def _empty_strided(usual: Any, /, *args: Any, pin_memory: bool = False, **options: Any) -> Any:
    x = usual.call_boxed(CPU_KEYS, *args, **options)
    return facilities.pin_memory(x) if pin_memory else x
