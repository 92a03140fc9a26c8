import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from click.testing import CliRunner

import opwire
from opwire.cli import main
from opwire_service.process import local_server


def run(*args, **env):
    return CliRunner().invoke(main, args, env=env, catch_exceptions=False)


def own_server(state_dir):
    """A server that makes its token, as it does when OPWIRE_TOKEN is not set."""
    return local_server(f"--state-dir={state_dir}", env={"OPWIRE_TOKEN": ""})


@contextmanager
def other_listener(port=0):
    """Something else on loopback. Yields its URL and the Authorization headers that it is sent."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["authorization"])
            self.send_error(404)

    with HTTPServer(("127.0.0.1", port), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}", seen
        finally:
            listener.shutdown()


def test_help_and_version():
    assert opwire.__version__ in run("--version").output
    for command in ("demo", "ops", "serve", "status", "token"):
        assert f"  {command} " in run("--help").output
    for variable in ("HOST", "PORT", "DEVICE", "MEMORY_LIMIT", "STATE_DIR", "LEASE"):
        assert f"OPWIRE_{variable}" in run("serve", "--help").output


def test_flags_win_over_variables():
    env = {"OPWIRE_DEVICE": "reference", "OPWIRE_MEMORY_LIMIT": "1GiB", "OPWIRE_LEASE": "77"}
    with (
        local_server("--memory-limit", "64 MiB", env=env) as server,
        opwire.connect(server.url, server.token) as context,
    ):
        assert context.transport.info.lease == 77
        result = run("status", "--json", OPWIRE_URL=server.url, OPWIRE_TOKEN=server.token)
    status = json.loads(result.output)
    assert (status["device"], status["limit_bytes"], status["contexts"]) == ("reference", 2**26, 1)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--port", "http"),
        ("--port", "65536"),
        ("--device", "abacus"),
        ("--memory-limit", "lots"),
        ("--memory-limit", "0"),
        ("--lease", "-1"),
        ("--lease", "nan"),
    ],
)
def test_a_bad_value_is_named(flag, value):
    variable = "OPWIRE" + flag[1:].replace("-", "_").upper()
    for result in (run("serve", flag, value), run("serve", **{variable: value})):
        assert result.exit_code == 2
        assert f"{flag} ({variable})" in result.output


def test_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run("serve", f"--port={port}")
    assert result.exit_code == 1
    assert f"port {port}" in result.output
    assert "already in use" in result.output


def test_token_is_private_and_lasts(tmp_path):
    state = tmp_path / "state"
    token = run("token", f"--state-dir={state}").output
    assert len(token.strip()) >= 32
    assert run("token", OPWIRE_STATE_DIR=str(state)).output == token
    assert [x.stat().st_mode & 0o777 for x in (state, *state.iterdir())] == [0o700, 0o600]
    assert run("token", OPWIRE_TOKEN="sixteen-letters!").output == "sixteen-letters!\n"


def test_an_empty_token_file_is_refused(tmp_path):
    (tmp_path / "token").touch()
    result = run("serve", "--port=0", f"--state-dir={tmp_path}")
    assert result.exit_code == 1
    assert f"{tmp_path / 'token'} does not hold a token" in result.output


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_own_token_goes_to_own_server_alone(tmp_path, stop):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfsaved-by-an-editor\r\n")
    with own_server(tmp_path) as server:
        for url in (server.url, server.url.replace("127.0.0.1", "localhost")):
            with opwire.connect(url):
                assert opwire.ones(3).sum().item() == 3
        assert run("status", "--url", server.url).exit_code == 0
        with other_listener() as (url, seen):
            assert "not as an opwire server" in run("status", "--url", url).output
        assert seen == [None]
        server.process.send_signal(stop)
        assert server.process.wait() == (0 if stop == signal.SIGTERM else -stop)
    with other_listener(int(server.url.rpartition(":")[2])) as (url, seen):
        run("status", "--url", url)
    assert seen == [None]


def test_status(server):
    shown = run("status", "--url", server.url, OPWIRE_TOKEN=server.token).output
    assert "instruction set" in shown
    assert "4 GiB" in shown
    refused = run("status", "--url", server.url)
    assert refused.exit_code == 1
    assert "no token was sent" in refused.output


def test_status_with_no_server():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        result = run("status", "--url", f"127.0.0.1:{deaf.getsockname()[1]}")
    assert result.exit_code == 1
    assert "Start one there with `opwire serve`" in result.output


def test_ops(server):
    listed = run("ops", "NN.SOFTMAX").output
    assert any(line.startswith("nn.softmax(x, axis=-1") for line in listed.splitlines())
    assert "matmul" not in listed
    assert run("ops", "nn.softmax", OPWIRE_URL="embedded").output == listed
    assert run("ops", "nn.softmax", "--url", server.url, OPWIRE_TOKEN=server.token).output == listed


def test_demo(tmp_path):
    command = [sys.executable, "-Werror", "-m", "opwire", "demo"]
    env = {**os.environ, "XDG_STATE_HOME": str(tmp_path)}
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert result.stdout.count("agrees with NumPy") == 2
    assert not result.stderr
    assert not list(tmp_path.iterdir())
