import importlib.util
import os
import subprocess
import sys


def test_a_missing_library_or_driver_says_what_to_install():
    command = [sys.executable, "-m", "opwire", "serve", "--device", "cuda", "--port", "0"]
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        command, env=hidden, capture_output=True, text=True, timeout=60, check=False
    )
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    has_cupy = importlib.util.find_spec("cupy") is not None
    assert ("NVIDIA's driver" if has_cupy else "pip install '.[cuda]'") in done.stderr
