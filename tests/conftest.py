import os
import tempfile

import httpx
import pytest
from hypothesis import HealthCheck, settings

import opwire
from opwire_service.process import local_server

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

TARGETS = ("embedded", "reference", "websocket", "rest")


@pytest.fixture(scope="session", autouse=True)
def private_environment():
    """Keep the developer's own server, token and state out of the tests."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as state:
        for name in list(os.environ):
            if name.startswith("OPWIRE_") and name != "OPWIRE_INSTRUCTION_SET":
                patch.delenv(name)
        patch.setenv("XDG_STATE_HOME", state)
        yield


@pytest.fixture(scope="session")
def server(private_environment):
    with local_server("--memory-limit=4GiB") as running:
        yield running


@pytest.fixture(scope="session")
def http(server):
    headers = {"authorization": f"Bearer {server.token}"}
    with httpx.Client(base_url=server.url, headers=headers, trust_env=False, timeout=60) as client:
        yield client


def open_target(request, target):
    if target in ("embedded", "reference"):
        return opwire.connect("embedded", device="cpu" if target == "embedded" else "reference")
    server = request.getfixturevalue("server")
    return opwire.connect(server.url, server.token, transport=target)


@pytest.fixture(params=TARGETS)
def context(request):
    """A current context on each device and route in turn."""
    with open_target(request, request.param) as opened:
        yield opened


@pytest.fixture
def embedded(request):
    """A current context on the embedded engine, for what does not depend on the route."""
    with open_target(request, "embedded") as opened:
        yield opened


@pytest.fixture
def remote(request):
    """A current context on a real server."""
    with open_target(request, "websocket") as opened:
        yield opened
