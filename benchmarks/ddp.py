"""What a second node gains in DistributedDataParallel: `python -m benchmarks.ddp`.

Each node is pinned to a core, and so is its rank. One node runs the plain model, with no DDP.
"""

import argparse
import os
import tempfile
import time
from contextlib import ExitStack

import torch
import torch.distributed as dist

import opwire.torch  # noqa: F401
from opwire_service.process import local_server

CORES = sorted(os.sched_getaffinity(0))


def rank_main(rank, ranks, store, options, rates):
    os.sched_setaffinity(0, {CORES[rank]})
    dist.init_process_group("hccl", f"file://{store}", rank=rank, world_size=ranks)
    torch.npu.set_device(rank)
    width = options.width
    layers = [x for _ in range(4) for x in (torch.nn.Linear(width, width), torch.nn.ReLU())]
    model = torch.nn.Sequential(*layers).npu()
    if ranks > 1:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    x = torch.randn(options.batch, width, device="npu")

    def run(steps):
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        dist.barrier(device_ids=[rank])
        return ranks * options.batch * steps / (time.perf_counter() - start)

    run(3)
    rate = run(options.steps)
    if rank == 0:
        rates.put(rate)
    dist.destroy_process_group()


def samples_a_second(ranks, options):
    with ExitStack() as stack:
        urls, same_token = [], {}
        for core in CORES[:ranks]:
            os.sched_setaffinity(0, {core})  # which the node inherits
            node = stack.enter_context(local_server("--memory-limit=4GiB", env=same_token))
            urls.append(node.url)
            same_token.setdefault("OPWIRE_TOKEN", node.token)
        os.sched_setaffinity(0, CORES)
        os.environ.update(same_token, OPWIRE_URL=",".join(urls), OPWIRE_DEVICES=str(ranks))
        store = f"{stack.enter_context(tempfile.TemporaryDirectory())}/store"
        rates = torch.multiprocessing.get_context("spawn").SimpleQueue()
        torch.multiprocessing.spawn(rank_main, (ranks, store, options, rates), ranks)
        return rates.get()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024, help="of each of the four layers")
    parser.add_argument("--batch", type=int, default=2048, help="for each rank")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    if len(CORES) < 2:
        parser.error("this needs two cores")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    one, two = (samples_a_second(ranks, options) for ranks in (1, 2))
    print(f"samples a second: {one:.0f} on one node, {two:.0f} on two; {two / one:.2f} times")


if __name__ == "__main__":
    main()
