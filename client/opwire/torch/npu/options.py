"""The switches of Ascend's compiler and libraries. None of them changes a result."""

from collections.abc import Mapping
from types import SimpleNamespace

from opwire.runtime.waits import MODES, SyncDebug

__all__ = [
    "config",
    "conv",
    "get_sync_debug_mode",
    "is_jit_compile_false",
    "matmul",
    "set_compile_mode",
    "set_option",
    "set_sync_debug_mode",
]

config = SimpleNamespace(allow_internal_format=False)
conv = SimpleNamespace(allow_hf32=False)
matmul = SimpleNamespace(allow_hf32=False)
_options = {"jitCompile": "disable"}


def set_option(option: Mapping[str, str]) -> None:
    if not isinstance(option, Mapping):
        raise TypeError(f"set_option: option is {option!r}; expected a dict")
    _options.update(option)


def set_compile_mode(jit_compile: bool = False) -> None:
    set_option({"jitCompile": "enable" if jit_compile else "disable"})


def set_sync_debug_mode(debug_mode: int | str) -> None:
    """With "warn" or 1, each call that waits for the server warns. With "error" or 2, it raises."""
    if debug_mode not in (*MODES, *range(len(MODES))):
        raise RuntimeError(f"debug_mode is {debug_mode!r}; expected one of {MODES}, or 0 to 2")
    SyncDebug.mode = MODES.index(debug_mode) if isinstance(debug_mode, str) else debug_mode


def get_sync_debug_mode() -> int:
    return SyncDebug.mode


def is_jit_compile_false() -> bool:
    return _options["jitCompile"] == "disable"
