import pytest

from opwire import aclnn


def _as_device(context):
    assert (aclnn.init(), aclnn.rt.set_device(0)) == (0, 0)
    yield context
    assert aclnn.finalize() == 0


@pytest.fixture
def device(embedded):
    yield from _as_device(embedded)


@pytest.fixture
def every_device(context):
    yield from _as_device(context)
