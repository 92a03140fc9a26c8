"""Compiles CUDA source for the host with g++, and launches it."""

import atexit
import ctypes
import hashlib
import re
import shutil
import struct
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

_HERE = Path(__file__).parent
_FOLDER = Path(tempfile.mkdtemp(prefix="opwire-stand-in-"))
atexit.register(shutil.rmtree, _FOLDER, ignore_errors=True)
# Optimized, since the compiler must be as free as NVRTC to assume that `int` does not overflow.
_COMPILE = "g++ -std=c++17 -O1 -ffp-contract=off -fno-exceptions -fPIC -shared -w -pipe -x c++ -"
_INSTRUCTION = re.compile(r'asm\("([\w.]+) %0, %1;" : "=\w"\(([\w.]+)\) : "\w"\((.+?)\)\);')
_ENTRY = """
struct Arguments {{ {fields}; }};
extern "C" void entry(const Arguments *a) {{ opwire_kernel({names}); }}
"""


def built(source):
    """The path of a shared library."""
    path = _FOLDER / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
    if not path.exists():
        # Linking to the C++ library would take longer than compiling.
        command = [*_COMPILE.split(), f"-I{_HERE}", "-nostdlib", "-lgcc", "-o", path]
        done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
    return str(path)


@cache
def _grid():
    library = ctypes.CDLL(built('#include "grid.cpp"'), ctypes.RTLD_GLOBAL)
    library.run_grid.argtypes = [ctypes.c_void_p, ctypes.c_char_p, *[ctypes.c_int] * 4]
    return library


def compile_using_nvrtc(source, options, cache_in_memory):
    text = _INSTRUCTION.sub(lambda x: f"{x[2]} = {x[1].replace('.', '_')}({x[3]});", source)
    parameters, body = re.search(r"opwire_kernel\((.*?)\) \{(.*)", text, re.DOTALL).groups()
    names = ", ".join(f"a->{name}" for name in re.findall(r"(\w+)(?:,|$)", parameters))
    entry = _ENTRY.format(fields=parameters.replace(",", ";"), names=names)
    has_barriers = "team.fold" in body or "keep_boxes" in body
    return (built(f'#include "cuda.h"\n{text}{entry}'), has_barriers), None


class Module:
    def load(self, binary):
        path, self._has_barriers = binary
        self._run = _grid().run_grid
        self._entry = ctypes.CDLL(path).entry

    def get_function(self, _name):
        return self._launch

    def _launch(self, grid, block, arguments, _shared_bytes, stream):
        # Each parameter is a multiple of 8 bytes, so they lie side by side.
        packed = b"".join(
            struct.pack("q", x) if isinstance(x, int) else x.tobytes() for x in arguments
        )
        sizes = (*grid, 1)[:2] + block
        stream.add(partial(self._run, self._entry, packed, *sizes, self._has_barriers))
