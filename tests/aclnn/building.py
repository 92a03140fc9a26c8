"""Builds and runs programs against a toolkit. The check of the installed wheels uses it too."""

import os
import subprocess
from pathlib import Path

import numpy as np

EXAMPLE = Path(__file__).parents[2] / "examples" / "aclnn_sequence.cpp"
STRICT = ("-Wall", "-Wextra", "-Werror")
SANITIZED = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def make_toolkit(opwire, folder, *flags):
    env = {**os.environ, "CFLAGS": " ".join([*STRICT, *flags])}
    subprocess.run([opwire, "toolkit", folder], env=env, check=True)
    return folder


def build(source, toolkit, *flags):
    program = toolkit / source.stem
    compiler = "c++" if source.suffix == ".cpp" else "cc"
    libraries = ["-lascendcl", "-lnnopbase", "-lopapi", "-lacl_op_compiler", "-pthread"]
    paths = ["-I", toolkit / "include", "-L", toolkit / "lib64"]
    subprocess.run(
        [compiler, *STRICT, *flags, source, *paths, *libraries, "-o", program], check=True
    )
    return program


def output_of(*command, env=None):
    done = subprocess.run(
        command, env=env, capture_output=True, text=True, timeout=120, check=False
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


def check_example(opwire, program, env=None):
    image = np.pad(np.arange(12).reshape(2, 2, 3), [(0, 0), (1, 1), (1, 1)])
    columns = np.array([image[c, i::2, j : j + 4 : 2].ravel() for c, i, j in np.ndindex(2, 2, 2)])
    added = 100 * np.outer(range(8), range(4))
    once = columns / 2 + added
    expected = {"im2col": columns, "addr": once, "addr in place": once / 2 + added}
    lines = (line.split(":") for line in output_of(opwire, "run", program, env=env).splitlines())
    printed = {name: [float(x) for x in values.split()] for name, values in lines}
    assert printed == {name: x.ravel().tolist() for name, x in expected.items()}
