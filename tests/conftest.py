import gc
import os
import tempfile

import httpx
import pytest
from hypothesis import HealthCheck, settings

import opwire
from opwire_kernels.devices import open_device
from opwire_service.process import local_server

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

TARGETS = ("embedded", "reference", "websocket", "rest", "cuda")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="For the embedded engine and the server.")
    parser.addoption(
        "--compile-seeds", type=int, default=4, help="How many random programs torch.compile gets."
    )
    parser.addoption(
        "--all-architectures", action="store_true", help="Compile each of transformers' models."
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spare the garbage collector the modules and tests, which would take it a second each time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def private_environment():
    """Keep the developer's own server, token and state out of the tests."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as state:
        for name in list(os.environ):
            if name.startswith("OPWIRE_") and name != "OPWIRE_INSTRUCTION_SET":
                patch.delenv(name)
        patch.setenv("XDG_STATE_HOME", state)
        # An operator that PyTorch's device lacks must not pass a test by running on the CPU.
        patch.setenv("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")
        yield


@pytest.fixture(scope="session")
def server(private_environment, pytestconfig):
    device = pytestconfig.getoption("device")
    with local_server("--memory-limit=4GiB", f"--device={device}") as running:
        yield running


@pytest.fixture(scope="session")
def http(server):
    headers = {"authorization": f"Bearer {server.token}"}
    with httpx.Client(base_url=server.url, headers=headers, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture(scope="session")
def gpu():
    """The name of a GPU, if there is one."""
    try:
        return open_device("cuda:0").name
    except ValueError as error:
        pytest.skip(str(error))


def open_target(request, target):
    if target == "cuda":
        return opwire.connect("embedded", device=request.getfixturevalue("gpu"))
    if target in ("embedded", "reference"):
        device = request.config.getoption("device") if target == "embedded" else target
        return opwire.connect("embedded", device=device)
    server = request.getfixturevalue("server")
    return opwire.connect(server.url, server.token, transport=target)


@pytest.fixture(params=TARGETS)
def context(request):
    """A current context on each device and route in turn."""
    with open_target(request, request.param) as opened:
        yield opened


@pytest.fixture(scope="module", params=TARGETS)
def shared_context(request):
    """As `context`, but one for a whole table of cases: connecting takes longer than a case."""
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
