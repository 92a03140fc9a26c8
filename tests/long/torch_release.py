"""Runs the tests of PyTorch's device on a named release of PyTorch.

    python -m tests.long.torch_release RELEASE [--folder FOLDER] [--quick] [PYTEST'S ARGUMENTS]

The release is installed once, beside this environment's own, in FOLDER/torch-RELEASE. On Linux
that is a CUDA build of about 5 GB.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
WHOLE = "tests/torch_device"
# The files that lean most on PyTorch's private parts.
QUICK = """
    libraries test_autograd.py test_compile.py test_npu_module.py test_operators.py
    test_patches.py test_saving.py
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("release")
    parser.add_argument("--folder", type=Path, default=ROOT / "build")
    parser.add_argument("--quick", action="store_true", help="Run only the most telling files.")
    options, rest = parser.parse_known_args()
    target = options.folder.resolve() / f"torch-{options.release}"
    if not (target / "torch").is_dir():
        install = ["pip", "install", "--python", sys.executable, "--target", target]
        subprocess.run(
            [sys.executable, "-m", "uv", *install, f"torch=={options.release}"], check=True
        )
    environment = {**os.environ, "PYTHONPATH": str(target)}
    announce = "import torch; print('PyTorch', torch.__version__)"
    subprocess.run([sys.executable, "-c", announce], env=environment, check=True)
    paths = [f"{WHOLE}/{name}" for name in QUICK.split()] if options.quick else [WHOLE]
    command = [sys.executable, "-m", "pytest", "-q", *paths, *rest]
    return subprocess.call(command, cwd=ROOT, env=environment)


if __name__ == "__main__":
    raise SystemExit(main())
