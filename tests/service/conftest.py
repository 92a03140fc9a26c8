from itertools import count
from types import SimpleNamespace

import pytest

from opwire_service.process import local_server
from opwire_service.tenants import TenantsFile
from tests.service.browser import browser as browser


@pytest.fixture(scope="session")
def shared(private_environment, tmp_path_factory):
    """A server with tenants. `add(**limits)` makes one, and returns its name and token."""
    state = tmp_path_factory.mktemp("state")
    tenants, names = TenantsFile(state), (f"tenant{number}" for number in count())

    def add(**limits):
        name = next(names)
        return name, tenants.add(name, **limits)

    flags = ("--memory-limit=1GiB", "--work-limit=1e11", "--allow-origin=https://listed.example")
    with local_server(f"--state-dir={state}", *flags) as server:
        yield SimpleNamespace(**server._asdict(), state=state, tenants=tenants, add=add)
