"""Installs the built packages as a user would, and runs the docs and the main paths from there.

    python -m tests.long.installed DIST [--resolution lowest-direct]

DIST holds the wheels and the source archives. The resolution says which end of each dependency's
range to take. The other tests use an editable install, which hides what a wheel lacks.
"""

import argparse
import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from importlib.util import find_spec
from pathlib import Path

from opwire_service.process import local_server
from tests.aclnn import building
from tests.helpers import environment
from tests.test_docs import DEFAULT_URL, PAGES, program

ROOT = Path(__file__).parents[2]
CLIENT = ["client/opwire"]
WHOLE = [*CLIENT, "kernels/opwire_kernels", "service/opwire_service"]

# Between them they call every dependency, and the private parts of uvicorn and websockets.
MAIN_PATHS = [
    "tests/test_docs.py::test_python_examples",
    "tests/test_docs.py::test_curl_examples",
    "tests/client/test_checkpoints.py",
    "tests/client/test_float8.py",
    "tests/client/test_frames.py",
    "tests/client/test_transfers.py",
    "tests/service/test_cli.py",
    "tests/service/test_ops.py",
    "tests/service/test_protocol.py",
    "tests/service/test_state_faults.py",
]
WITH_TORCH = ["tests/test_docs.py::test_python_examples", "tests/client/test_run.py"]
TORCH_PAGES = " or ".join(name for name, page in PAGES.items() if "import torch" in page)


def run(*command, **options):
    print("+", *(str(word).partition("\n")[0] for word in command), flush=True)
    subprocess.run(command, check=True, **options)


def uv(*arguments):
    run(sys.executable, "-m", "uv", "--quiet", *arguments)


def only(folder, pattern):
    (path,) = folder.glob(pattern)
    return path


def check_contents(dist, name, packages):
    """Every file of the packages is in both archives, whatever its name."""
    with zipfile.ZipFile(only(dist, f"{name}-*.whl")) as wheel:
        held = set(wheel.namelist())
    with tarfile.open(only(dist, f"{name}-*.tar.gz")) as sdist:
        sources = {x.split("/", 2 if packages is WHOLE else 1)[-1] for x in sdist.getnames()}
    wanted = {
        path.relative_to((ROOT / package).parent).as_posix()
        for package in packages
        for path in (ROOT / package).rglob("*")
        if path.is_file() and path.suffix not in (".pyc", ".so")
    }
    assert not (missing := wanted - (held & sources)), f"{name} lacks {sorted(missing)}"


def install(folder, wheel, project, resolution):
    """A new environment's Python. `project` makes the wheel's dependencies direct ones."""
    uv("venv", f"--python={sys.executable}", folder)
    python = folder / "bin" / "python"
    requirements = ("--requirements", project / "pyproject.toml", f"--resolution={resolution}")
    uv("pip", "install", f"--python={python}", "--compile-bytecode", wheel, *requirements)
    uv("pip", "freeze", f"--python={python}")
    return python


def check_toolkit(python, env=None):
    """The C++ example, as it is and under sanitizers."""
    opwire = python.with_name("opwire")
    toolkit = building.make_toolkit(opwire, python.parents[1] / "toolkit")
    for flags in ((), building.SANITIZED):
        building.check_example(opwire, building.build(building.EXAMPLE, toolkit, *flags), env)


def check_client(python):
    with local_server() as server:
        options = {"env": environment(server), "cwd": python.parent}
        example = program(PAGES["README.md"]).replace(DEFAULT_URL, server.url).lstrip()
        run(python, "-Werror", "-c", example, **options)
        run(python.with_name("opwire"), "status", **options)
        versions = "from importlib.metadata import version; import acl; print(version('torch_npu'))"
        run(python.with_name("opwire"), "run", "-c", versions, **options)
        check_toolkit(python, environment(server))


def check_whole(python):
    run(python.with_name("opwire"), "demo", cwd=python.parent)
    check_toolkit(python)
    uv("pip", "install", f"--python={python}", "hypothesis", "pytest", "pytest-timeout")
    plugins = ("--disable-plugin-autoload", "-p", "pytest_timeout", "-p", "no:cacheprovider")
    pytest = (python, "-m", "pytest", "-q", *plugins)
    run(*pytest, *MAIN_PATHS, "-k", f"not ({TORCH_PAGES})", cwd=ROOT)
    # PyTorch is borrowed, to save installing it again. The path comes last, so it shadows nothing.
    site = only(python.parents[1], "lib/*/site-packages")
    (site / "borrowed.pth").write_text(str(Path(find_spec("torch").origin).parents[1]))
    run(python, "-c", f"import opwire; assert opwire.__file__.startswith({str(site)!r})", cwd=ROOT)
    run(*pytest, *WITH_TORCH, "-k", f"test_run or {TORCH_PAGES}", cwd=ROOT)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dist", type=Path)
    parser.add_argument("--resolution", choices=["highest", "lowest-direct"], default="highest")
    options = parser.parse_args()
    os.environ.pop("PYTHONPATH", None)
    for name, packages, project, check in (
        ("opwire_client", CLIENT, ROOT / "client", check_client),
        ("opwire", WHOLE, ROOT, check_whole),
    ):
        check_contents(options.dist, name, packages)
        wheel = only(options.dist, f"{name}-*.whl")
        with tempfile.TemporaryDirectory() as folder:
            check(install(Path(folder), wheel, project, options.resolution))


if __name__ == "__main__":
    main()
