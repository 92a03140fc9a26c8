import pytest

from opwire import mindspore as ms
from opwire.mindspore import release


@pytest.fixture(autouse=True)
def release_2(monkeypatch, embedded):
    monkeypatch.setattr(release._Following, "version", release.VERSIONS["2"])
    monkeypatch.setattr(release._Following, "stated", True)
    monkeypatch.setattr("opwire.mindspore.functions.random._global_seed", None)  # to put it back
    ms.set_seed(0)
    yield
    ms.set_context(mode=ms.PYNATIVE_MODE)
