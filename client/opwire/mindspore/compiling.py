"""`jit`."""

from collections.abc import Callable
from typing import Any


def jit(fn: Callable[..., Any] | None = None, **_options: Any) -> Callable[..., Any]:
    """`fn` itself, as a bare decorator or with options. Calls are already batched."""
    return jit if fn is None else fn
