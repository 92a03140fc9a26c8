"""`make sanitize` runs this: the kernels' tests, on the build in the folder that it is given."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

if __name__ == "__main__":
    # An editable install has an import hook, which would find the ordinary build first.
    sys.meta_path[:] = [x for x in sys.meta_path if "ScikitBuild" not in type(x).__name__]
    sys.path.insert(0, str(Path(sys.argv[1]).resolve()))
    from opwire_kernels.cpu import native

    if "OPWIRE_INSTRUCTION_SET" not in os.environ:
        for name in native.SUPPORTED:
            env = {**os.environ, "OPWIRE_INSTRUCTION_SET": name}
            subprocess.run([sys.executable, *sys.orig_argv[1:]], env=env, check=True)
        sys.exit()
    module = sys.modules[f"opwire_kernels.cpu._{native.INSTRUCTION_SET}"]
    assert b"__asan_init" in Path(module.__file__).read_bytes(), f"{module} is not sanitized"
    # Only Python's output is captured, or a sanitizer's report would die with the process.
    # The test of plainer instruction sets would start processes on the ordinary build.
    sys.exit(
        pytest.main(["-q", "--capture=sys", "-k", "not plainer", "tests/kernels", "tests/engine"])
    )
