"""The switches of Ascend's compiler and libraries. None of them changes a result."""

from collections.abc import Mapping
from enum import IntEnum
from types import SimpleNamespace

from opwire.runtime.waits import MODES, SyncDebug

__all__ = [
    "CubeMathType",
    "are_compatible_impl_enabled",
    "config",
    "conv",
    "get_mm_bmm_format_nd",
    "get_sync_debug_mode",
    "is_jit_compile_false",
    "matmul",
    "set_compile_mode",
    "set_mm_bmm_format_nd",
    "set_option",
    "set_sync_debug_mode",
    "use_compatible_impl",
]

config = SimpleNamespace(allow_internal_format=False)
conv = SimpleNamespace(allow_hf32=False)
matmul = SimpleNamespace(allow_hf32=False, cube_math_type=None)
_options = {"jitCompile": "disable"}
# The options that are also attributes.
_SWITCHES = {
    "ALLOW_INTERNAL_FORMAT": (config, "allow_internal_format"),
    "ALLOW_CONV_HF32": (conv, "allow_hf32"),
    "ALLOW_MATMUL_HF32": (matmul, "allow_hf32"),
}


class CubeMathType(IntEnum):
    """What precision a product may give up. The device gives up none."""

    KEEP_DTYPE = 0
    ALLOW_FP32_DOWN_PRECISION = 1
    USE_FP16 = 2
    USE_HF32 = 3
    USE_FP32_ADD = 4
    FORCE_GRP_ACC_FOR_FP32 = USE_FP32_ADD


def set_option(option: Mapping[str, str]) -> None:
    if not isinstance(option, Mapping):
        raise TypeError(f"set_option: option is {option!r}; expected a dict")
    _options.update(option)
    for name in option.keys() & _SWITCHES:
        setattr(*_SWITCHES[name], option[name] == "enable")


def get_option(name: str) -> bytes | None:
    if name in _SWITCHES:
        return b"enable" if getattr(*_SWITCHES[name]) else b"disable"
    return str(_options[name]).encode() if name in _options else None


def use_compatible_impl(is_enable: bool) -> None:
    """Ascend then computes some operators as PyTorch does. This device always does."""
    set_option({"TORCH_NPU_USE_COMPATIBLE_IMPL": "1" if is_enable else "0"})


def are_compatible_impl_enabled() -> bool:
    return _options.get("TORCH_NPU_USE_COMPATIBLE_IMPL") == "1"


def set_mm_bmm_format_nd(is_nd: bool = True) -> None:
    set_option({"MM_BMM_ND_ENABLE": "enable" if is_nd else "disable"})


def get_mm_bmm_format_nd() -> bool:
    return _options.get("MM_BMM_ND_ENABLE") != "disable"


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
