"""Runs PyTorch's own launchers on the device, on one server and on two, against the CPU's losses.

    python -m tests.long.distributed [CASE...]

The launchers' store listens on every interface, so all of this runs in a network namespace that
has only loopback.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

from opwire_service.process import local_server

PROGRAMS = str(Path(__file__).with_name("distributed_programs.py"))
RUN = [sys.executable, "-m", "opwire", "run"]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
TORCHRUN += ["--master-port=29500", PROGRAMS]
ACCELERATE = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
ACCELERATE += ["--main_process_ip=127.0.0.1", PROGRAMS]
CASES = {
    "torchrun": [*TORCHRUN, "ddp", "fsdp2", "tensor_parallel"],
    "documented": [*TORCHRUN, "documented"],
    "cuda": ["--cuda", *TORCHRUN, "nccl"],
    "accelerate": [*ACCELERATE, "accelerated"],
    "trainer": [*TORCHRUN, "trainer"],
    "spread": [PROGRAMS, "spread", "data_parallel"],
}


def main(names):
    limit = "--memory-limit=96MiB"
    with local_server(limit) as one, local_server(limit, env={"OPWIRE_TOKEN": one.token}) as other:
        env = os.environ | {"OPWIRE_TOKEN": one.token, "GLOO_SOCKET_IFNAME": "lo"}
        for name in names:
            for urls in ([one.url], [one.url, other.url])[name == "spread" :]:
                print(f"== {name} on {len(urls)} server(s)", flush=True)
                env["OPWIRE_URL"] = ",".join(urls)
                count = {"OPWIRE_DEVICES": "2"} if name == "spread" else {}
                subprocess.run([*RUN, *CASES[name]], env=env | count, check=True, timeout=600)


if __name__ == "__main__":
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", *sys.orig_argv]
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *inside])
    main(sys.argv[1:] or CASES)
