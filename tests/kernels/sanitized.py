"""`make sanitize` runs this: the kernels' tests, on the build in the folder that it is given."""

import sys
from pathlib import Path

import pytest

if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    # An editable install has an import hook, which would find the ordinary build first.
    sys.meta_path[:] = [x for x in sys.meta_path if "ScikitBuild" not in type(x).__name__]
    sys.path.insert(0, str(folder))
    from opwire_kernels.cpu import native

    module = sys.modules[f"opwire_kernels.cpu._{native.INSTRUCTION_SET}"]
    assert b"__asan_init" in Path(module.__file__).read_bytes(), f"{module} is not sanitized"
    # Only Python's output is captured, or a sanitizer's report would die with the process.
    sys.exit(pytest.main(["-q", "--capture=sys", *(sys.argv[2:] or ["tests/kernels"])]))
