"""The log of a server that is used, refused and made to fail."""

import json
import os
import socket
import subprocess
import sys

import httpx
import pytest

import opwire
from opwire_service.tenants import TenantsFile

TOKEN, WRONG_TOKEN = "the-operators-token", "a-mistyped-token"

# The real command, with faults that no request can bring about.
FAULTY_SERVER = """
import threading, warnings
from opwire.cli import main
from opwire_service.api import app
from opwire_service.engine.scheduling import steps

class Unraisable:
    def __del__(self):
        raise RuntimeError("in a finalizer")

@app.health.get("/v1/contexts/{context}/fault")
async def fault(request: app.Request):
    warnings.warn("a warning")
    Unraisable()
    thread = threading.Thread(target=lambda: 1 / 0)
    thread.start()
    thread.join()
    raise RuntimeError(f"in a route: {request.url} {request.headers}")

def run(step, account, run=steps.Compute.run):
    if step.name == "tanh":
        raise RuntimeError("in a kernel")
    run(step, account)

steps.Compute.run = run
main()
"""


def misuse(url, token):
    """Returns the id of the context that it used."""
    with opwire.connect(url, token) as context, httpx.Client(trust_env=False) as http:
        path = f"{url}/v1/contexts/{context.transport.info.id}"
        with pytest.raises(opwire.OpwireError, match="the kernel failed"):
            opwire.tanh(opwire.ones(3)).numpy()
        for tail, given, extra, status in [
            ("", WRONG_TOKEN, {}, 401),
            ("", token, {"origin": "https://example.com"}, 403),
            ("", TOKEN, {}, 410),
            ("/batches/x", token, {}, 400),
            ("/fault", token, {}, 500),
        ]:
            headers = {"authorization": f"Bearer {given}", "connection": "close", **extra}
            assert http.get(path + tail, headers=headers).status_code == status
        with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as raw:
            raw.sendall(f"GET {path} {token}\r\n\r\n".encode())
            assert b" 400 " in raw.recv(1024)
        return context.transport.info.id


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """The log's text, and the secrets that the server saw, the context's id last."""
    state = tmp_path_factory.mktemp("state")
    token = TenantsFile(state).add("alice")
    flags = ["--port=0", f"--state-dir={state}", "--log-level=debug", "--until-stdin-closes"]
    with (
        (state / "log").open("w") as file,
        subprocess.Popen(
            [sys.executable, "-c", FAULTY_SERVER, "serve", *flags],
            env={**os.environ, "OPWIRE_TOKEN": TOKEN, "OPWIRE_DRAIN": "0"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=file,
            text=True,
        ) as process,
    ):
        context_id = misuse(process.stdout.readline().split()[-1], token)
    return (state / "log").read_text(), [TOKEN, WRONG_TOKEN, token, context_id]


def test_every_line_is_json(log):
    records = [json.loads(line) for line in log[0].splitlines()]
    assert records and all({"event", "level", "timestamp"} <= x.keys() for x in records)


def test_contexts_and_refusals_are_recorded(log):
    text, (*_, context_id) = log
    records = [json.loads(line) for line in text.splitlines()]
    assert [(x["event"], x["tenant"], x["context"]) for x in records if "context" in x] == [
        ("context opened", "alice", context_id[:6]),
        ("context closed", "alice", context_id[:6]),
    ]
    refused = [(x["code"], x["peer"]) for x in records if x["event"] == "request refused"]
    assert refused == [("unauthenticated", "127.0.0.1"), ("forbidden", "127.0.0.1")]


@pytest.mark.parametrize(
    "cause", ["in a kernel", "in a route", "in a finalizer", "ZeroDivisionError", "a warning"]
)
def test_a_fault_leaves_its_cause(log, cause):
    assert cause in log[0]


def test_no_secret_is_logged(log):
    text, secrets = log
    assert not [secret for secret in secrets if secret in text]
