"""`opwire pool` on a real Ray cluster, and clients that are given a list of nodes."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner

import opwire
from opwire.cli import main
from opwire.runtime.network import retry
from opwire_service.process import local_server
from tests.helpers import http_client

# A network with nothing but loopback. Every process in it ends when the first one does.
ISOLATED = [
    *("setpriv", "--pdeathsig=KILL", "unshare", "--map-root-user", "--net"),
    *("--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
]


@pytest.fixture
def home():
    """Shorter than `tmp_path`, since Ray keeps Unix sockets in it."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def test_ray_replaces_a_killed_node(home):
    try:
        subprocess.run([*ISOLATED, "true"], check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("no network namespace can be made here, and Ray must not run outside one")
    # Without these, Ray asks cloud-metadata addresses, probes for a route out and reports usage.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    command = [*ISOLATED, sys.executable, "-m", "tests.pool.on_ray"]
    subprocess.run(command, env=env, cwd=Path(__file__).parents[2], check=True, timeout=240)


def test_the_command_starts_no_cluster_of_its_own(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)  # so that it cannot, whatever it does
    for address in ("local", ""):
        result = CliRunner().invoke(main, ["pool", "--ray", address, "--nodes=1"])
        assert "expected a running cluster" in result.output


@pytest.mark.parametrize("command", ["status", "drain", "ops"])
def test_commands_for_one_server_refuse_a_list(command):
    result = CliRunner().invoke(main, [command], env={"OPWIRE_URL": "127.0.0.1:1,127.0.0.1:2"})
    assert "name one with --url" in result.output


def test_a_list_of_nodes_passes_over_the_drained_and_the_dead(monkeypatch):
    monkeypatch.setattr(retry, "_RETRY_SECONDS", 0.2)
    with (
        local_server() as one,
        local_server(env={"OPWIRE_TOKEN": one.token}) as two,
        http_client(one) as http,
    ):
        urls = f"{one.url}, {two.url}"
        with pytest.raises(opwire.AuthenticationError):
            opwire.connect(urls, "wrong")
        http.put("/v1/drain")
        with opwire.connect(urls, one.token) as first, opwire.connect(urls, one.token) as second:
            assert first.transport.address == second.transport.address == two.url
            x = opwire.arange(3)
            two.process.kill()
            two.process.wait()
            with pytest.raises(opwire.ContextLostError):
                x.numpy()
        with pytest.raises(opwire.ServerUnreachableError, match="none of the 2 nodes"):
            opwire.connect(urls, one.token)
        http.delete("/v1/drain")
        with opwire.connect(urls, one.token):
            assert opwire.arange(3).tolist() == [0, 1, 2]
