import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "examples" / "train.py"


def test_learns_the_digits_in_constant_memory():
    output = subprocess.run([sys.executable, SCRIPT], capture_output=True, text=True, check=True)
    epochs = re.findall(r"accuracy ([\d.]+)%, server memory (\d+) to (\d+) bytes", output.stdout)
    assert len(epochs) > 1
    assert float(epochs[-1][0]) >= 97
    (held,) = {int(size) for _, *sizes in epochs for size in sizes}
    assert held > 1797 * 64 * 4  # the digits themselves
