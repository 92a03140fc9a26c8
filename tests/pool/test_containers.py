"""What a server makes of a container's limits, and the image's health check."""

import ctypes
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import trustme

from opwire_kernels import host
from opwire_kernels.cpu.openblas import OPENBLAS
from opwire_service.process import local_server
from tests.helpers import http_client

MIB = 2**20
V1 = "5:cpuset:/\n4:cpu,cpuacct:/pods/a\n3:memory:/pods/a\n0::/\n"


def v1_limits(group, quota, memory):
    return {
        f"cpu/{group}/cpu.cfs_quota_us": quota,
        f"cpu/{group}/cpu.cfs_period_us": 100_000,
        f"memory/{group}/memory.limit_in_bytes": memory,
    }


UNLIMITED = (-1, 2**63 - 4096)


@pytest.mark.parametrize(
    ("own", "files", "cpus"),
    [
        ("0::/pods/a\n", {"pods/a/cpu.max": "250000 100000", "pods/memory.max": MIB}, 3),
        ("0::/\n", {"cpu.max": "max 100000", "memory.max": MIB}, 64),
        (V1, v1_limits("pods", 250_000, MIB) | v1_limits("pods/a", *UNLIMITED), 3),
        (V1, v1_limits(".", 50_000, MIB), 1),  # as Docker mounts it
        (V1, v1_limits("pods/a", -1, MIB), 64),
    ],
)
def test_limits_on_192_cores(tmp_path, monkeypatch, own, files, cpus):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr(host, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(192), raising=False)
    assert (host.usable_cpus(), host.usable_memory()) == (cpus, MIB)


def test_openblas_is_built_for_as_many_threads():
    describe = ctypes.CFUNCTYPE(ctypes.c_char_p)(("scipy_openblas_get_config", OPENBLAS))
    assert int(describe().split(b"MAX_THREADS=")[1]) >= host._MOST_THREADS


@pytest.mark.filterwarnings("ignore")  # Ray's, as it loads
def test_nodes_that_share_a_card_fit_on_it_together(monkeypatch):
    from opwire_service.ray_pool import _gpu_flags  # noqa: PLC0415

    runtime = SimpleNamespace(getDeviceProperties=lambda _: {"totalGlobalMem": 80_000})
    monkeypatch.setitem(sys.modules, "cupy.cuda", SimpleNamespace(runtime=runtime))
    assert _gpu_flags(0.25) == ["--memory-limit=18000"]
    assert _gpu_flags(0) == _gpu_flags(1) == []


def probe(server):
    command = [sys.executable, "-m", "opwire_service.probe"]
    return subprocess.call(command, env={**os.environ, "OPWIRE_PORT": server.url.split(":")[-1]})


def test_the_health_check_with_and_without_tls(server, tmp_path, capfd):
    authority, chain = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("tensors.example").private_key_and_cert_chain_pem.write_to_path(chain)
    assert probe(server) == 0
    with local_server(f"--tls-cert={chain}") as secure:
        assert probe(secure) == 0
        with http_client(secure, verify=False) as http:
            http.put("/v1/drain").raise_for_status()
        assert probe(secure) == 1
    assert probe(secure) == 1
    assert not capfd.readouterr().err
