"""Runs each of `cuda_scripts` on the CPU and under `opwire run --cuda`, and compares the losses.

    python -m tests.long.cuda_losses

It needs `lightning`, which the development environment lacks.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from opwire_service.process import local_server
from tests.helpers import environment


def losses(*command, **options):
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [sys.executable, *command], cwd=folder, stdout=subprocess.PIPE, check=True, **options
        )
    return np.array(json.loads(done.stdout.splitlines()[-1]))


def main():
    with local_server() as server:
        strict = {
            **environment(server),
            "HF_HUB_OFFLINE": "1",
            "TORCH_NPU_FALLBACK_CPU_DISABLE": "1",
        }
        for script in sorted(Path(__file__).with_name("cuda_scripts").glob("*.py")):
            wanted = losses(script, "cpu")
            got = losses("-m", "opwire", "run", "--cuda", script, "gpu", env=strict)
            np.testing.assert_allclose(got, wanted, rtol=1e-4)
            print(f"{script.name}: {len(got)} losses, within {abs(got - wanted).max():.1e}")


if __name__ == "__main__":
    main()
