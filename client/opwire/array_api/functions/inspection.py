"""What `__array_namespace_info__()` tells code that is written for any array library."""

from typing import Any

from opwire.array_api.arguments import context_for
from opwire.array_api.functions.dtype_queries import isdtype
from opwire.array_api.promotion import DEFAULT_DTYPES
from opwire.prims.dtypes import BY_NAME, FLOAT8, HALF, DType
from opwire.prims.layout import MAX_RANK
from opwire.runtime.context import Context
from opwire.runtime.current import current_context


class NamespaceInfo:
    """The namespace's abilities. A device is a `Context`, and all of them have the same dtypes."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> Context:
        return current_context()

    def devices(self) -> tuple[Context, ...]:
        """The current context. Others come from `opwire.connect`."""
        return (current_context(),)

    def default_dtypes(self, *, device: Context | None = None) -> dict[str, DType]:
        context_for(device)
        return {
            "real floating": DEFAULT_DTYPES[float],
            "complex floating": DEFAULT_DTYPES[complex],
            "integral": DEFAULT_DTYPES[int],
            "indexing": DEFAULT_DTYPES[int],
        }

    def dtypes(self, *, device: Context | None = None, kind: Any = None) -> dict[str, DType]:
        """The standard's dtypes, which leave out the floats of under 32 bits."""
        context_for(device)
        return {
            name: dtype
            for name, dtype in BY_NAME.items()
            if dtype not in HALF | FLOAT8 and (kind is None or isdtype(dtype, kind))
        }


def __array_namespace_info__() -> NamespaceInfo:  # noqa: N807
    """The namespace's capabilities, devices and dtypes."""
    return NamespaceInfo()
