import os

import pytest

from opwire_service.process import local_server


@pytest.fixture(scope="session")
def two_nodes(server):
    """The variables of a program whose devices lie on two servers."""
    with local_server("--memory-limit=256MiB", env={"OPWIRE_TOKEN": server.token}) as second:
        yield {
            **os.environ,
            "OPWIRE_URL": f"{server.url},{second.url}",
            "OPWIRE_TOKEN": server.token,
        }
