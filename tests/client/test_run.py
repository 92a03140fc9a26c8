"""`opwire run` changes what the vendors' names import, and nothing else about a program."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.helpers import run_python

NAMES = ("torch_npu", "mindspore", "acl", "libkdnn_ext")


@pytest.fixture
def run(tmp_path):
    def run(*command, **variables):
        return subprocess.run(
            [sys.executable, "-m", "opwire", "run", *command],
            cwd=tmp_path,
            env={**os.environ, **variables},
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )

    return run


def printed(done):
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


@pytest.mark.parametrize("start", [["job.py"], ["-m", "job"], ["python", "job.py"]], ids=" ".join)
def test_a_program_gets_its_own_arguments(run, tmp_path, start):
    (tmp_path / "job.py").write_text("import sys, acl; print(__name__, acl.__name__, sys.argv[1:])")
    arguments = ["--help", "--url", "a b", "--", "-m"]
    assert printed(run(*start, *arguments)) == f"__main__ opwire.aclnn {arguments}"


def test_names_are_found_without_importing_anything_in_a_grandchild(run):
    probe = f"""
        import importlib.util, sys
        assert all(importlib.util.find_spec(name) for name in {NAMES})
        print([name for name in ("opwire", "torch", "numpy") if name in sys.modules])
    """
    done = run("sh", "-c", 'python -c "$0"; exit $?', textwrap.dedent(probe))
    assert printed(done) == "[]"


def test_submodules_are_the_same_objects_under_both_names(run):
    program = """
        import importlib.util, acl.rt, opwire.aclnn
        from acl.util import bytes_to_ptr
        assert acl is opwire.aclnn and bytes_to_ptr is opwire.aclnn.util.bytes_to_ptr
        assert importlib.util.find_spec("acl.constants")
        assert not importlib.util.find_spec("acl.absent")
        print(acl.rt.__spec__.name)
    """
    assert printed(run("-c", textwrap.dedent(program))) == "opwire.aclnn.rt"


def test_libraries_find_each_names_version_and_the_device(run):
    program = f"""
        from importlib import metadata
        import torch
        assert torch.ones(2, device="npu").sum().item() == 2
        import libkdnn_ext, mindspore, opwire, torch_npu
        owners = metadata.packages_distributions()
        assert [metadata.version(owners[name][0]) for name in {NAMES}] == [
            torch_npu.__version__,
            mindspore.__version__,
            opwire.__version__,
            libkdnn_ext.get_version()["productVersion"].decode(),
        ]
        assert metadata.version("torch-npu").split(".")[:2] == torch.__version__.split(".")[:2]
    """
    printed(run("-c", textwrap.dedent(program)))


def test_the_users_path_and_sitecustomize_are_kept(run, tmp_path):
    (own := tmp_path / "own").mkdir()
    (own / "sitecustomize.py").write_text("print('customized')")
    (own / "acl.py").write_text("raise ImportError('the installed package')")
    done = run("-uc", "import acl; print(acl.__name__)", PYTHONPATH=str(own), PYTHONUNBUFFERED="1")
    assert printed(done).split()[-2:] == ["customized", "opwire.aclnn"]


def test_statuses_and_signals_are_the_commands_own(run):
    assert run("-c", "raise SystemExit(7)").returncode == 7
    for number in (signal.SIGTERM, signal.SIGPIPE):
        assert run("sh", "-c", f"kill -{number:d} $$").returncode == -number
    absent = run("no-such-program")
    assert (absent.returncode, "no-such-program" in absent.stderr) == (127, True)


def test_url_names_the_server(run, server):
    program = "import opwire; print(opwire.current_context())"
    done = run("--url", server.url, "-c", program, OPWIRE_TOKEN=server.token)
    assert server.url in printed(done)


def test_nothing_is_shadowed_outside_it():
    run_python(f"""
        import importlib.metadata, importlib.util, opwire.cli
        for spec in filter(None, map(importlib.util.find_spec, {NAMES})):
            assert "stand_ins" not in spec.origin
        for found in importlib.metadata.distributions():
            assert "stand_ins" not in str(found.locate_file(""))
    """)
