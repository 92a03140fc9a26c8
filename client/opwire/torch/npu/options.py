"""The switches of Ascend's compiler and libraries. They are kept, and change no result."""

from collections.abc import Mapping
from types import SimpleNamespace

__all__ = ["config", "conv", "is_jit_compile_false", "matmul", "set_compile_mode", "set_option"]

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


def is_jit_compile_false() -> bool:
    return _options["jitCompile"] == "disable"
