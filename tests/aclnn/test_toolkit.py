"""C and C++ programs, built against `opwire toolkit`. The library itself is under sanitizers."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from opwire_service.process import local_server
from tests.aclnn.building import (
    EXAMPLE,
    SANITIZED,
    STRICT,
    build,
    check_example,
    make_toolkit,
    output_of,
)
from tests.helpers import environment, http_client

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the toolkit is for Linux")

OPWIRE = Path(sys.executable).with_name("opwire")
SCENARIOS = """
    handles repeats memory options mappings weights captures threads devices forks
    children failures halves
"""


@pytest.fixture(scope="session")
def toolkit(tmp_path_factory):
    return make_toolkit(OPWIRE, tmp_path_factory.mktemp("with space, and comma"), "-O0", *SANITIZED)


@pytest.fixture(scope="session")
def scenarios(toolkit):
    return build(Path(__file__).with_name("scenarios.c"), toolkit, *SANITIZED)


def test_the_example(toolkit):
    check_example(OPWIRE, build(EXAMPLE, toolkit, *SANITIZED))


def test_scenarios(scenarios, server):
    env = environment(server) | {"OPWIRE_DEVICES": "2"}
    printed = output_of(OPWIRE, "run", scenarios, *SCENARIOS.split(), env=env)
    assert printed.split() == SCENARIOS.split()


def test_a_thread_that_only_repeats_an_executor_is_served(scenarios):
    """The program has no standard input or output, and ends without aclFinalize."""
    assert output_of(OPWIRE, "run", "sh", "-c", 'exec "$0" <&- >&-', scenarios) == ""


@pytest.mark.parametrize("language", [("cc", "-xc", "-std=c99"), ("c++", "-xc++", "-std=c++11")])
def test_the_headers_compile_strictly(toolkit, language):
    source = "".join(f'#include "{path}"\n' for path in toolkit.glob("include/*/*.h"))
    command = [*language, *STRICT, "-pedantic", "-fsyntax-only", "-"]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.mark.parametrize(
    ("python", "reason"),
    [("", "start it with `opwire run"), ("/no/python", "cannot start"), ("/bin/true", "has ended")],
)
def test_a_program_without_its_python_is_told_why(scenarios, python, reason):
    env = {**os.environ, "OPWIRE_PYTHON": python}
    done = subprocess.run([scenarios], env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert reason in done.stderr.splitlines()[-1]


@contextmanager
def outage(scenarios, server):
    """Gives a function that lets the program go on to its next pause, and returns what it said."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = [OPWIRE, "run", scenarios, "outage"]
    with subprocess.Popen(command, env=environment(server), **pipes) as program:

        def go_on():
            program.stdin.write("\n")
            return program.stdout.readline()

        assert program.stdout.readline() == "ready\n"
        yield go_on
        program.communicate()


def test_operators_do_not_wait_for_the_server_and_a_lost_context_is_a_status(scenarios):
    with local_server() as server:
        with outage(scenarios, server) as go_on:
            server.process.send_signal(signal.SIGSTOP)
            try:
                assert go_on() == "ready\n"
            finally:
                server.process.send_signal(signal.SIGCONT)
            assert go_on() == "0 right\n"
        with outage(scenarios, server) as go_on:
            with http_client(server) as http:
                for row in http.get("/v1/contexts").json()["contexts"]:
                    http.delete(f"/v1/contexts/{row['label']}").raise_for_status()
            assert go_on() == "ready\n"
            assert go_on().startswith("107002 aclrtSynchronizeDevice: ")


def test_only_its_own_folder_is_written_over(tmp_path):
    (tmp_path / "include").mkdir()
    for folder, reason in [(tmp_path, "did not put it there"), (tmp_path / "new", "cannot run")]:
        env = {**os.environ, "CC": "no-such-compiler"}
        done = subprocess.run(
            [OPWIRE, "toolkit", folder], env=env, capture_output=True, check=False
        )
        assert done.returncode == 1
        assert reason in done.stderr.decode()
    assert list(tmp_path.rglob("*")) == [tmp_path / "include"]
