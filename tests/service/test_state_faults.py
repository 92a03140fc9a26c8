"""What a server does when its state directory is away, full or damaged."""

import hashlib
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import opwire
from opwire_service.directory import Directory
from opwire_service.engine.engine import Engine
from opwire_service.settings import ServerSettings
from opwire_service.tenants import TenantsFile
from tests.helpers import http_client

STORED = Path(__file__).with_name("stored")


def file_of(shared, tenant, name):
    digest = hashlib.sha256(name.encode()).hexdigest()
    return shared.state / "published" / tenant / f"{digest}.safetensors"


@pytest.mark.parametrize("stand_in", [None, b"", b'{"format": 1, "ten', b"\xff\0", "folder"])
def test_contexts_outlast_a_gap_in_the_tenants_file(shared, stand_in):
    _, token = shared.add()
    path, aside = shared.tenants.path, shared.state / "aside"
    with opwire.connect(shared.url, token), http_client(shared, token) as http:
        x = opwire.ones(3) + 1
        path.rename(aside)
        try:
            if stand_in == "folder":
                path.mkdir()
            elif stand_in is not None:
                path.write_bytes(stand_in)
            assert http.get("/v1/status").is_success  # each request looks at the file
        finally:
            if path.is_dir():
                path.rmdir()
            aside.replace(path)
        assert x.tolist() == [2, 2, 2]


def test_a_revocation_is_not_missed_when_one_read_fails(tmp_path, monkeypatch, caplog):
    tenants, engine = TenantsFile(tmp_path), Engine(ServerSettings(state_dir=tmp_path))
    token = tenants.add("ada")
    directory = Directory(engine, "the operator's token")
    tenants.revoke("ada")

    def fail(*_):
        raise OSError("Stale file handle")

    try:
        with monkeypatch.context() as patch:
            patch.setattr(Path, "read_text", fail)
            directory.refresh()
            directory.refresh()
        assert caplog.messages.count("tenants not read") == 1
        assert directory.authenticate(token) is None
    finally:
        engine.shut_down()


def test_on_a_full_disk_a_publish_says_so_and_a_token_can_be_revoked(tmp_path):
    mount = 'mount -t tmpfs -o size=256k tmpfs "$0" && exec "$@"'
    small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
    if not shutil.which("unshare") or subprocess.call([*small_disk, "true"]):
        pytest.skip("no file system can be mounted here")
    program = f"""if True:
        import contextlib, pathlib, opwire, pytest
        from opwire_service.process import local_server
        from opwire_service.tenants import TenantsFile

        state = pathlib.Path({str(tmp_path)!r})
        tenants = TenantsFile(state)
        ada, bob = tenants.add("ada"), tenants.add("bob")
        with local_server(f"--state-dir={{state}}") as server, opwire.connect(server.url, bob):
            opwire.publish("w", {{"w": [1, 2]}})
            with contextlib.suppress(OSError):
                (state / "filler").write_bytes(bytes(2**20))
            with pytest.raises(opwire.OpwireError, match="No space left on device"):
                opwire.publish("w", {{"w": [3, 4]}})
            tenants.revoke("ada")
            with pytest.raises(opwire.AuthenticationError):
                opwire.connect(server.url, ada)
            assert opwire.lookup("w")["w"].tolist() == [1, 2]
            assert list(tenants.read()) == ["bob"]
            (state / "filler").unlink()
            opwire.connect(server.url, tenants.add("ada")).close()
    """
    done = subprocess.run(
        [*small_disk, sys.executable, "-c", program], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert "published tensors not stored" in done.stderr


def test_no_changed_bit_of_a_published_file_changes_its_tensors(tmp_path):
    tensors = {"a": np.array([[1, 2]], "f4"), "b": np.array([3], "i1"), "c": np.array([4], "i1")}
    engine = Engine(ServerSettings(state_dir=tmp_path))
    weights = engine.tenancy().weights

    def described(arrays):
        return {key: (x.dtype, x.tolist()) for key, x in arrays.items()}

    try:
        weights.publish("w", tensors)
        (path,) = tmp_path.rglob("*.safetensors")
        whole = path.read_bytes()
        changes = [whole.replace(b"F32", b"I32"), whole.replace(b"[1,2]", b"[2,1]")]
        changes += [whole[:i] + bytes([x ^ 1]) + whole[i + 1 :] for i, x in enumerate(whole)]
        for changed in changes:
            path.write_bytes(changed)
            with suppress(opwire.OpwireError):
                found = described({key: x.array for key, x in weights.lookup("w").items()})
                assert found == described(tensors)
    finally:
        engine.shut_down()


def test_a_lost_block_is_named_and_publishing_again_mends_it(shared):
    name, token = shared.add()
    with opwire.connect(shared.url, token):
        opwire.publish("w", {"w": opwire.ones(4096)})
        with file_of(shared, name, "w").open("r+b") as file:
            file.seek(-4096, os.SEEK_END)
            file.write(bytes(4096))
        with pytest.raises(opwire.OpwireError, match="'w' is damaged; publish it again"):
            opwire.lookup("w")
        assert opwire.memory_stats()["tenant_allocated_bytes"] == 0
        opwire.publish("w", {"w": opwire.ones(4096)})
        assert opwire.lookup("w")["w"].sum().item() == 4096


def test_what_version_0_1_published_without_checksums_opens(shared):
    name, token = shared.add()
    path = file_of(shared, name, "old")
    path.parent.mkdir(parents=True)
    shutil.copy(STORED / "published_0.1.0.safetensors", path)
    with opwire.connect(shared.url, token):
        assert [(x["name"], x["tensors"]) for x in opwire.list_published()] == [("old", 5)]
        found = opwire.lookup("old")
        assert {key: (x.dtype.name, x.shape, x.tolist()) for key, x in found.items()} == {
            "w": ("float32", (2, 3), [[1.5, -2, 3], [4, 5, 6]]),
            "half": ("bfloat16", (2,), [0.25, -8]),
            "mask": ("bool", (2,), [True, False]),
            "count": ("int64", (), 7),
            "none": ("uint16", (0, 2), []),
        }


def test_a_short_token_is_refused_from_either_source(tmp_path):
    (tmp_path / "token").write_text("fifteen-letters\n")
    for given, source in ((None, "token has 15"), ("abc", "OPWIRE_TOKEN has 3")):
        with pytest.raises(ValueError, match=f"{source} characters; expected at least 16"):
            ServerSettings(state_dir=tmp_path, token=given).resolve_token()
