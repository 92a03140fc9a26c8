"""Builds the C kernels for another CPU or with another compiler, and tests them there.

    python -m tests.long.builds BUILD [--whole]

Arm builds run under emulation, on x86-64 Linux. They need micromamba and Debian's qemu-user,
gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
"""

import argparse
import os
import shlex
import shutil
import sys
import sysconfig
from unittest import mock

import pytest

from opwire_kernels.cpu import native
from tests.long.installed import ROOT, run, uv

VERSION = sysconfig.get_python_version()
BUILT = ROOT / "build" / "other"
# The compiler and the instruction set. The last is as near to a Mac's build as Linux gets.
BUILDS = {
    "clang": ("clang", native.SUPPORTED[-1]),
    "arm": ("aarch64-linux-gnu-gcc", "neon"),
    "arm-clang": ("clang --target=aarch64-linux-gnu", "neon"),
}
# Armv8.2, as Kunpeng 920 is. QEMU's default has SVE and signed pointers, which it runs slowly.
EMULATOR = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"]
OPTIONS = ["-q", "--disable-plugin-autoload", "-p", "pytest_timeout", "-p", "no:cacheprovider"]
# One set of parameters for each test, and nothing that starts a server.
SAMPLE = ["--sample=1", "-k", "not (plainer or websocket or rest or cuda)"]


def arm_python():
    """The prefix of an Arm Python that has the dependencies."""
    prefix = BUILT / "python"
    if not prefix.exists():
        channel = ("--override-channels", "--channel=conda-forge", "--platform=linux-aarch64")
        options = ("--quiet", "--yes", "--no-pyc", f"--prefix={prefix}", *channel)
        run("micromamba", "create", *options, f"python={VERSION}")
    uv(
        *("pip", "install", f"--python={sys.executable}", "--compile-bytecode"),
        *("--python-platform=aarch64-manylinux_2_28", "--only-binary=:all:"),
        f"--target={prefix}/lib/python{VERSION}/site-packages",
        f"--requirements={ROOT / 'pyproject.toml'}",
        *("hypothesis", "mpmath", "pytest", "pytest-timeout"),
    )
    return prefix


def build(folder, compiler, instruction_set):
    """Returns a script that starts a Python in which the package is this build."""
    defines = {"ONLY_INSTRUCTION_SET": instruction_set, "CMAKE_COMPILE_WARNING_AS_ERROR": "ON"}
    environment = {"PYTHONPATH": folder, "OPWIRE_INSTRUCTION_SET": instruction_set}
    if instruction_set == "neon":
        prefix = arm_python()
        defines |= {"CMAKE_SYSTEM_NAME": "Linux", "CMAKE_SYSTEM_PROCESSOR": "aarch64"}
        # Named so, the script is `sys.executable`, and child processes are emulated too.
        python = [*EMULATOR, "-0", folder / "python", prefix / "bin" / "python"]
        environment["PYTHONHOME"] = prefix
    else:
        # Without `site`, since an editable install's import hook would find the ordinary build.
        python = [sys.executable, "-S"]
        environment["PYTHONPATH"] = os.pathsep.join([str(folder), *sys.path])

    shutil.rmtree(folder, ignore_errors=True)
    run(
        *(sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", f"--target={folder}"),
        *(f"--config-settings=cmake.define.{name}={value}" for name, value in defines.items()),
        ROOT,
        env={"CMAKE_BUILD_PARALLEL_LEVEL": "1", **os.environ, "CC": compiler},
    )
    # Each is named for this machine's CPU.
    for module in list(folder.glob("opwire_kernels/cpu/*.so")):
        module.rename(module.with_name(module.name.partition(".")[0] + ".so"))
    command = ["env", *(f"{name}={value}" for name, value in environment.items()), *python]
    (folder / "python").write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    (folder / "python").chmod(0o755)
    return folder / "python"


def check_kernels(python, whole):
    sampling = ("-p", "tests.long.sampling")
    chosen = ["-k", "not plainer", "--timeout=0"] if whole else SAMPLE
    run(python, "-m", "pytest", *OPTIONS, *sampling, *chosen, "tests/kernels", cwd=ROOT)


def check_operators(python):
    """The oracles need PyTorch, so they stay in this process. Only the server is of the build."""
    with mock.patch.object(sys, "executable", str(python)):
        tests = f"{ROOT}/tests/operators/test_table.py::test_values"
        return pytest.main([*OPTIONS, "-k", "websocket", tests])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", choices=BUILDS)
    parser.add_argument("--whole", action="store_true", help="Test all kernels and operators.")
    options = parser.parse_args()
    python = build(BUILT / options.build, *BUILDS[options.build])
    check_kernels(python, options.whole)
    if options.whole:
        sys.exit(check_operators(python))


if __name__ == "__main__":
    main()
