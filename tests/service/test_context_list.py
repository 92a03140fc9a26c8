"""Contexts are listed and closed by their label, and a call ends when its caller hangs up."""

import json
import re
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import opwire
from opwire.cli import main
from opwire_service.process import local_server
from opwire_service.tenants import TenantsFile
from tests.helpers import eventually, http_client
from tests.service.busy import endless_call, raw_request, socket_to, start_endless


@pytest.fixture(scope="module")
def site(private_environment, tmp_path_factory):
    """A server with two tenants, whose log goes to a file."""
    state = tmp_path_factory.mktemp("state")
    tokens = {name: TenantsFile(state).add(name) for name in ("alice", "bob")}
    with (
        (state / "log").open("w") as log,
        local_server(f"--state-dir={state}", stderr=log) as server,
        http_client(server) as http,
    ):
        yield SimpleNamespace(**server._asdict(), **tokens, http=http, log=state / "log")


def cli(site, token, *args):
    env = {"OPWIRE_URL": site.url, "OPWIRE_TOKEN": token}
    return CliRunner().invoke(main, ["contexts", *args], env=env, catch_exceptions=False)


def listed(site):
    return site.http.get("/v1/contexts").json()["contexts"]


def running(site):
    return [x["name"] for row in listed(site) for x in row["running"]]


def test_the_operator_sees_and_ends_a_tenants_work(site):
    with opwire.connect(site.url, site.alice) as alice, opwire.connect(site.url, site.bob) as bob:
        kept = opwire.ones(2**20, opwire.int8, device=bob)
        bob.synchronize()
        result, label = start_endless(alice), alice.transport.info.id[:6]
        eventually(lambda: running(site))
        _, first, second = cli(site, site.token).output.splitlines()
        assert re.fullmatch(r"\S{6} +bob +1(\.0+)? MiB +0 .* -", first)
        assert re.fullmatch(rf"{label} +alice .* \w*prod\w* for [\d.]+ s", second)
        assert cli(site, site.token, "close", label).exit_code == 0
        with pytest.raises(opwire.ContextLostError, match="operator closed it"):
            result.item()
        eventually(lambda: site.http.get("/v1/status").json()["queued_batches"] == 0)
        assert kept[-1].item() == 1
        assert "no open context" in cli(site, site.token, "close", label).output


def test_a_tenant_reaches_only_its_own_and_a_label_opens_nothing(site):
    with opwire.connect(site.url, site.alice) as alice, http_client(site, site.alice) as http:
        whole = alice.transport.info.id
        label = whole[:6]
        assert json.loads(cli(site, site.bob, "--json").output) == {"contexts": []}
        for name in (label, whole):
            assert cli(site, site.bob, "close", name).exit_code == 1
        for viewer in (http, site.http):
            assert label in (text := viewer.get("/v1/contexts").text) and whole[6:12] not in text
            assert viewer.get(f"/v1/contexts/{label}").status_code == 410
            assert viewer.post("/v1/ops/eye", json={"context": label}).status_code == 410
        assert opwire.ones(1).item() == 1
        assert cli(site, site.alice, "close", whole).exit_code == 0
        with pytest.raises(opwire.ContextLostError, match="its tenant's token"):
            opwire.ones(1).item()


@pytest.mark.parametrize("label", ["-abcde", "--abcd", "a/../b"])
def test_any_label_reaches_the_server_as_text(site, label):
    result = cli(site, site.token, "close", label, "--url", site.url)
    assert result.exit_code == 1 and (repr(label) in result.output or "Not Found" in result.output)


def test_a_call_by_name_is_listed_and_can_be_closed(site):
    with socket_to(site) as caller:
        caller.sendall(endless_call(site.alice))
        eventually(lambda: running(site))
        (row,) = listed(site)
        assert (row["tenant"], row["one_call"]) == ("alice", True)
        assert site.http.delete(f"/v1/contexts/{row['label']}").status_code == 204
        assert caller.recv(12) == b"HTTP/1.1 410"


@pytest.mark.parametrize(
    ("padding", "pipelined"), [(0, 0), (2**20, 0), (0, 2)], ids=["plain", "large", "pipelined"]
)
def test_a_call_ends_when_its_caller_hangs_up(site, padding, pipelined):
    if (padding or pipelined) and sys.platform != "linux":
        pytest.skip("only Linux tells of a hang-up on a socket that is not being read")
    context = site.http.post("/v1/contexts").json()["id"]
    path = f"/v1/contexts/{context}"
    site.http.post(f"{path}/batches", json={"number": 0, "uploads": [{"handle": 1, "size": 4}]})
    site.http.put(f"{path}/uploads/1", content=b"\0\0\x80\x3f")
    for within in (context, None):
        with socket_to(site) as caller:
            caller.sendall(endless_call(site.token, within, padding))
            eventually(lambda: running(site))
            caller.sendall(raw_request(site.token, "GET", "/v1/status") * pipelined)
        eventually(lambda: [(x["buffers"], x["queued_batches"]) for x in listed(site)] == [(1, 0)])
        eventually(lambda: site.http.get("/v1/status").json()["queued_batches"] == 0)
    call = {"context": context, "args": [{"handle": 1, "dtype": "float32", "shape": []}]}
    assert site.http.post("/v1/ops/negative", json=call).json()["outputs"][0]["data"] == [-1]
    site.http.delete(path)
    assert "Traceback" not in site.log.read_text()


def test_pipelined_requests_are_answered_in_order_or_dropped_quietly(site):
    calls = b"".join(
        raw_request(site.bob, "POST", "/v1/ops/arange", {"args": [n]}) for n in (1, 2, 50_000, 3)
    )
    for wanted in (0, 1) * 5:  # with bytes left unread, closing resets the connection
        with socket_to(site) as caller:
            caller.sendall(calls)
            caller.recv(wanted)
    with socket_to(site) as caller:
        caller.sendall(calls)
        answers = b""
        while b'"data":[0,1,2]}' not in answers:
            answers += caller.recv(2**20)
    assert re.findall(rb'"shape":\[(\d+)\]', answers) == [b"1", b"2", b"50000", b"3"]
    with http_client(site, site.bob) as http:
        eventually(lambda: http.get("/v1/status").json()["allocated_bytes"] == 0)
    assert "Traceback" not in site.log.read_text()
