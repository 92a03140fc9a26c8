"""Tenants' tokens, quotas and privacy, and which web pages may call."""

import numpy as np
import pytest
from click.testing import CliRunner
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import opwire
from benchmarks import sharing
from opwire_service.commands import token as token_command
from opwire_service.tenants import Limits, TenantsFile
from tests.helpers import eventually, http_client

MIB = 2**20


def test_a_token_is_added_and_revoked_without_a_restart(shared):
    def run(*words):
        result = CliRunner().invoke(token_command, [*words, f"--state-dir={shared.state}"])
        assert result.exit_code == 0, result.output
        return result.output.strip()

    token = run("add", "ada", "--quota=8MiB")
    assert token not in shared.tenants.path.read_text()
    with opwire.connect(shared.url, token):
        x = opwire.ones(2)
        assert opwire.memory_stats()["limit_bytes"] == 8 * MIB
        run("set", "ada", "--quota=9MiB")
        assert opwire.memory_stats()["limit_bytes"] == 9 * MIB
        run("revoke", "ada")
        with pytest.raises(opwire.AuthenticationError, match="revoked"):
            opwire.connect(shared.url, token)
        with pytest.raises((opwire.ContextLostError, opwire.AuthenticationError)):
            x.numpy()


def test_a_tenants_file_of_format_1_is_read(tmp_path):
    (tmp_path / "tenants.json").write_text(
        '{"format": 1, "tenants": {"ada": {"token_sha256": "ab", "quota": 5, "disk_quota": null,'
        ' "contexts": 3}, "bob": {"token_sha256": "cd"}}}'
    )
    read = {name: (x.token_sha256, x.limits) for name, x in TenantsFile(tmp_path).read().items()}
    assert read == {"ada": ("ab", Limits(5, None, 3)), "bob": ("cd", Limits(None, None, 256))}


def test_a_quota_spans_a_tenants_contexts_and_no_one_elses(shared):
    (_, small), (_, other) = shared.add(quota=8 * MIB), shared.add()
    with opwire.connect(shared.url, small):
        kept = opwire.ones(5 * MIB, opwire.uint8)
        opwire.synchronize()
        with (
            opwire.connect(shared.url, small),
            pytest.raises(opwire.OutOfMemoryError, match="quota"),
        ):
            opwire.ones(5 * MIB, opwire.uint8).numpy()
        with pytest.raises(opwire.OutOfMemoryError):  # for its workspace
            opwire.argsort(kept[: MIB // 3].reshape(-1, 1), axis=0).numpy()
        with opwire.connect(shared.url, other):
            assert opwire.ones(50 * MIB, opwire.uint8)[-1].item() == 1
        assert kept.numpy().all()


def test_contexts_are_limited(shared):
    _, token = shared.add(contexts=1)
    with opwire.connect(shared.url, token), pytest.raises(opwire.LimitError, match="close one"):
        opwire.connect(shared.url, token)
    opwire.connect(shared.url, token).close()


def test_a_tenant_sees_nothing_of_another(shared):
    (name, mine), (_, theirs) = shared.add(), shared.add()
    with opwire.connect(shared.url, mine) as context, http_client(shared, theirs) as http:
        x = opwire.ones(1000)
        opwire.publish("secret", {"x": x})
        path = f"/v1/contexts/{context.transport.info.id}"
        call = {"args": [{"handle": x.buffer.handle}], "context": context.transport.info.id}
        for response in (
            http.get(path),
            http.get(f"{path}/batches/0"),
            http.post(f"{path}/batches", json={"number": 0}),
            http.post("/v1/ops/abs", json=call),
        ):
            assert response.status_code == 410
        http.delete(path)
        by_name = {"args": [{"published": "secret", "key": "x"}]}
        assert http.post("/v1/ops/abs", json=by_name).status_code == 404
        assert http.get("/v1/published").json() == {"published": []}
        status = http.get("/v1/status")
        assert name not in status.text
        assert (status.json()["contexts"], status.json()["allocated_bytes"]) == (0, 0)
        assert x.numpy().all()


def test_no_old_bytes_show_in_empty_tensors_or_unfinished_uploads(shared):
    (_, first), (_, second) = shared.add(), shared.add()
    sizes = [1000, 100_000, 3 * MIB]
    with opwire.connect(shared.url, first):
        for size in sizes:
            opwire.full(size, 0xAB, opwire.uint8).numpy()
    with opwire.connect(shared.url, second):
        for size in sizes:
            assert 0xAB not in opwire.empty(size, opwire.uint8).numpy()
    with http_client(shared, second) as http:
        context = http.post("/v1/contexts").json()["id"]
        batch = {"number": 0, "uploads": [{"handle": 1, "size": 1000}]}
        http.post(f"/v1/contexts/{context}/batches", json=batch)
        response = http.post("/v1/ops/max", json={"args": [{"handle": 1}], "context": context})
        assert "upload has not finished" in response.json()["error"]["message"]


@pytest.mark.parametrize("origin", ["https://other.example", "null", "http://listed.example"])
def test_foreign_origins_are_refused(shared, origin):
    with http_client(shared) as http:
        response = http.get("/v1/status", headers={"origin": origin})
        assert response.status_code == 403
        assert "access-control-allow-origin" not in response.headers
        context = http.post("/v1/contexts").json()["id"]
        url = f"{shared.url.replace('http', 'ws')}/v1/contexts/{context}/socket"
        token = {"authorization": http.headers["authorization"]}
        with pytest.raises(InvalidStatus, match="403"):
            connect(url, origin=origin, additional_headers=token, proxy=None)


def test_a_listed_page_can_use_the_api_and_read_its_errors(shared):
    origin = {"origin": "https://listed.example"}
    asks = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    with http_client(shared) as http, http_client(shared, "wrong") as stranger:
        responses = [
            stranger.options("/v1/ops/add", headers=origin | asks),
            http.post("/v1/ops/add", json={"args": [1, 2]}, headers=origin),
            stranger.get("/v1/status", headers=origin),
        ]
        assert [x.status_code for x in responses] == [200, 200, 401]
        assert {x.headers["access-control-allow-origin"] for x in responses} == {origin["origin"]}
        assert http.get("/v1/status", headers={"origin": shared.url}).is_success


def test_answers_are_right_among_busy_neighbours(shared):
    matrix = np.random.default_rng(0).integers(-9, 9, (256, 256)).astype("float32")
    _, token = shared.add()
    with sharing.neighbours(shared.url, shared.tenants), opwire.connect(shared.url, token):
        x = opwire.asarray(matrix)
        for shift in range(20):
            np.testing.assert_array_equal((x @ (x + shift)).numpy(), matrix @ (matrix + shift))
    with http_client(shared, token) as http:
        eventually(lambda: http.get("/v1/status").json()["allocated_bytes"] == 0)
