"""The Compose file and the Kubernetes manifests, as their own tools read them."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

ROOT = Path(__file__).parents[2]


def output_of(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    env = {name: value for name, value in os.environ.items() if not name.startswith("COMPOSE_")}
    return subprocess.check_output([program, *arguments], cwd=ROOT, env=env)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [((), {"opwire"}), (("--profile=gpu",), {"gpu"}), (("--profile=pool",), {"node", "proxy"})],
)
def test_each_compose_profile_publishes_the_port_once(flags, expected):
    services = json.loads(output_of("docker-compose", *flags, "config", "--format=json"))[
        "services"
    ]
    assert services.keys() == expected
    (port,) = (port for service in services.values() for port in service.get("ports", ()))
    assert (port["host_ip"], port["published"]) == ("127.0.0.1", "8470")


@pytest.mark.parametrize("overlay", ["base", "gpu"])
def test_manifests_fit_the_kubernetes_schema(overlay):
    objects = list(
        yaml.safe_load_all(output_of("kubectl", "kustomize", f"deploy/kubernetes/{overlay}"))
    )
    for manifest in objects:
        kubernetes_validate.validate(manifest, kubernetes_validate.latest_version(), strict=True)

    (configuration,) = (x for x in objects if x["kind"] == "ConfigMap")
    assert configuration["data"]["haproxy.cfg"] == (ROOT / "deploy/haproxy/haproxy.cfg").read_text()
    node, proxy = (x["spec"]["template"]["spec"] for x in objects if x["kind"] == "Deployment")
    assert proxy["volumes"][0]["configMap"]["name"] == configuration["metadata"]["name"]
    (owner,) = (x["spec"]["template"]["spec"] for x in objects if x["kind"] == "Job")
    assert owner["volumes"][0] == node["volumes"][0]
    assert str(node["securityContext"]["runAsUser"]) in owner["containers"][0]["command"]
    nodes = next(x["spec"] for x in objects if x["kind"] == "Deployment")
    assert nodes["minReadySeconds"] > 2 * 30  # two layers of DNS caches
    (container,) = node["containers"]
    on_gpu = overlay == "gpu"
    assert container["image"].endswith(":gpu") == on_gpu
    assert ("nvidia.com/gpu" in container["resources"]["limits"]) == on_gpu
    assert "OPWIRE_TOKEN" in {variable["name"] for variable in container["env"]}
