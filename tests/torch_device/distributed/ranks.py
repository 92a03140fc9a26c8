"""Run by test_collectives.py: three ranks as one tenant, as two, and then on two servers."""

import os
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

import opwire
import opwire.torch
from opwire import torch_npu
from opwire.array_api import reading

RANKS = range(3)
Op = dist.ReduceOp


def data(rank, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(1, 9, shape, generator=generator).to(dtype)


def blank(*shape):
    return torch.zeros(shape, device="npu")


def same(x, expected):
    torch.testing.assert_close(x.cpu(), expected)


def reductions(rank):
    for dtype, op, fold in (
        (torch.float32, Op.SUM, lambda x: x.sum(0)),
        (torch.bfloat16, Op.AVG, lambda x: x.mean(0)),
        (torch.int16, Op.SUM, lambda x: x.sum(0).short()),
        (torch.complex64, Op.SUM, lambda x: x.sum(0)),
        (torch.float64, Op.PRODUCT, lambda x: x.prod(0)),
        (torch.int64, Op.MIN, lambda x: x.amin(0)),
        (torch.float16, Op.MAX, lambda x: x.amax(0)),
        (torch.uint8, Op.BXOR, lambda x: x[0] ^ x[1] ^ x[2]),
    ):
        dist.all_reduce(x := data(rank, 2, 3, dtype=dtype).npu(), op)
        same(x, fold(torch.stack([data(r, 2, 3, dtype=dtype) for r in RANKS])))
    # 256 + 1 + 1 is 256 if each sum is rounded.
    dist.all_reduce(x := torch.tensor(1.0 if rank else 256.0, dtype=torch.bfloat16).npu())
    assert x.item() == 258
    total = sum(data(r, 3, 4) for r in RANKS)
    dist.all_reduce((x := data(rank, 3, 4).npu())[:, ::2])
    same(x[:, ::2], total[:, ::2])
    same(x[:, 1::2], data(rank, 3, 4)[:, 1::2])
    dist.reduce(x := data(rank, 3, 4).npu(), 1)
    same(x, total if rank == 1 else data(rank, 3, 4))
    dist.reduce_scatter(x := blank(4), list(data(rank, 3, 4).npu()))
    same(x, total[rank])
    dist.reduce_scatter_tensor(x.zero_(), data(rank, 3, 4).npu().flatten())
    same(x, total[rank])
    same(functional.all_reduce(data(rank, 3, 4).npu(), "sum", dist.group.WORLD).wait(), total)
    dist.all_reduce(blank(0))


def movements(rank):
    dist.broadcast(x := data(rank, 5).npu(), 2)
    same(x, data(2, 5))
    dist.all_gather(parts := [blank(r + 1) for r in RANKS], data(rank, rank + 1).npu())
    same(torch.cat(parts), torch.cat([data(r, r + 1) for r in RANKS]))
    everything = torch.stack([data(r, 3) for r in RANKS])
    (x := blank(3, 3))[rank] = data(rank, 3).npu()
    dist.all_gather_into_tensor(x, x[rank])
    same(x, everything)
    x.zero_()
    dist.gather(data(rank, 3).npu(), list(x) if rank == 1 else None, 1)
    same(x, everything * (rank == 1))
    dist.scatter(x := blank(3), list(everything.npu()) if rank == 0 else None, 0)
    same(x, everything[rank])
    dist.all_to_all_single(x := data(rank, 3).npu(), x)
    same(x, everything[:, rank])
    dist.all_to_all(list(x := blank(3, 1)), list(data(rank, 3, 1).npu()))
    same(x, everything[:, rank, None])
    dist.all_to_all_single(x := blank(3 * rank, 2), data(rank, 3, 2).npu(), [rank] * 3, [0, 1, 2])
    same(x, torch.cat([data(r, 3, 2).split([0, 1, 2])[rank] for r in RANKS]))
    dist.all_gather_object(objects := [None] * 3, {"rank": rank})
    assert objects == [{"rank": r} for r in RANKS]
    dist.barrier(device_ids=[rank])


def views_and_narrow_types(rank):
    for dtype in (torch.bfloat16, torch.bool, torch.float16):
        values = [(data(r, 4, 6) % 3).to(dtype) for r in RANKS]
        for view in (torch.t, lambda x: x[:, 1], lambda x: x[1, 2], lambda x: x[:0]):
            dist.broadcast(x := view(values[rank].npu()), 1)
            same(x, view(values[1]))
            dist.all_reduce(x := view(values[rank].npu()))
            same(x, view(values[0] + values[1] + values[2]))
            if rank < 2:
                x = view(values[rank].npu())
                dist.recv(x, 0) if rank else dist.send(x, 1)
                same(x, view(values[0]))
    dist.all_gather_into_tensor(x := blank(2, 3).T, data(rank, 1, 1).npu().expand(1, 2))
    same(x, torch.cat([data(r, 1, 1) for r in RANKS]).expand(3, 2))


def calls_in_flight_keep_their_order(rank):
    x = torch.ones(2, device="npu")
    for work in [dist.all_reduce(x, async_op=True) for _ in range(4)]:
        assert work.wait() and work.is_completed()
    assert x.tolist() == [81, 81]


def a_late_rank_is_an_error(rank):
    group = dist.new_group(backend="hccl")
    dist.barrier(group, device_ids=[rank])
    group._get_backend(torch.device("npu")).set_timeout(timedelta(seconds=0.3))
    if rank != 2:
        with pytest.raises(RuntimeError, match=r"(?i)timed out|connection"):
            dist.all_reduce(blank(1), group=group)
    dist.barrier(device_ids=[rank])


def messages(rank):
    after, before = (rank + 1) % 3, (rank - 1) % 3
    first, second = blank(4), blank(2)
    calls = [dist.P2POp(dist.isend, data(rank, n).npu(), after) for n in (4, 2)]
    calls += [dist.P2POp(dist.irecv, x, before) for x in (first, second)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    same(torch.cat([first, second]), torch.cat([data(before, 4), data(before, 2)]))


def a_call_returns_before_the_others_arrive(rank):
    x, signal = data(rank, 4).npu(), blank(1)
    if rank == 1:
        dist.recv(signal, 0)
    work = dist.all_reduce(x, async_op=True)
    if rank == 0:
        assert not work.is_completed() and (blank(1) + 1).item() == 1
        with pytest.raises(dist.DistBackendError, match="did not finish"):
            work.wait(timedelta(milliseconds=1))
        dist.send(signal, 1)
    same(work.get_future().wait()[0], sum(data(r, 4) for r in RANKS))
    assert work.is_completed()


def mistakes_raise_on_every_rank(rank):
    with pytest.raises(RuntimeError, match="gives 1 elements to rank 2, which expects 2"):
        dist.all_reduce(blank(1 + rank // 2))
    with pytest.raises(RuntimeError, match="but rank 1 called broadcast"):
        dist.broadcast(blank(1), 0) if rank else dist.all_reduce(blank(1))
    x = blank(2)[torch.tensor([5 if rank == 2 else 0]).npu()]
    with pytest.raises(IndexError if rank == 2 else RuntimeError, match="5"):
        dist.all_reduce(x, async_op=True).wait()


def other_groups(rank):
    pair, gloo = dist.new_group([0, 2], backend="hccl"), dist.new_group(backend="gloo")
    if rank != 1:
        dist.all_reduce(x := data(rank, 3).npu(), group=pair)
        same(x, data(0, 3) + data(2, 3))
    dist.broadcast(x := data(rank, 3).npu(), 1, group=gloo)
    same(x, data(1, 3))


def training(rank):
    def model():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

    expected = model()
    expected(torch.cat([data(r, 2, 4) for r in RANKS])).square().mean().backward()
    (net := model()).register_parameter("unused", torch.nn.Parameter(torch.ones(1)))
    parallel = torch.nn.parallel.DistributedDataParallel(
        net.npu(), device_ids=[rank], find_unused_parameters=True
    )
    for _ in range(2):
        parallel.zero_grad()
        parallel(data(rank, 2, 4)).square().mean().backward()
    for name, theirs in expected.named_parameters():
        same(net.get_parameter(name).grad, theirs.grad)
    assert net.unused.grad is None


def nothing_passes_through_the_client(rank):
    x = torch.full((1000,), rank + 1.0, device="npu")
    before = torch.npu.memory_stats()["allocation.all.current"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "download", None)
        dist.all_reduce(x)
        if rank < 2:
            dist.recv(x, 0) if rank else dist.send(x, 1)
    assert x.sum().item() == 6000
    dist.barrier(device_ids=[rank])
    deadline = time.monotonic() + 10
    while torch.npu.memory_stats()["allocation.all.current"] != before:
        assert time.monotonic() < deadline, "a shared tensor was never freed"
    dist.barrier(device_ids=[rank])  # or the next collective's tensors could arrive first


def a_dead_rank_is_an_error(rank):
    x = blank(1)
    dist.barrier(device_ids=[rank])
    if rank == 2:
        time.sleep(0.2)
        os._exit(0)
    with pytest.raises(RuntimeError, match=r"(?i)connection|broken pipe"):
        dist.all_reduce(x)
    with pytest.raises(RuntimeError, match=r"(?i)connection|broken pipe"):
        dist.recv(x, 2)
    assert (x + 1).item() == 1


def products_with_a_collective(rank):
    hcom = dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(rank)
    xs, ws = ([data(r + n, *shape) for r in RANKS] for n, shape in ((0, (3, 4)), (3, (4, 2))))
    x, w, bias = xs[rank].half().npu(), ws[rank].half().npu(), data(9, 2)
    total = sum(x @ w for x, w in zip(xs, ws, strict=True))
    y = torch_npu.npu_mm_all_reduce_base(x[None], w, hcom, bias=bias.npu(), x3=blank(1, 3, 2) + 1)
    same(y[0], (total + 3 * (bias + 1)).half())
    scale = bias.half().npu()
    y = torch_npu.npu_mm_all_reduce_base(x, w.char(), hcom, antiquant_scale=scale)
    same(y, (total * bias).half())
    y = torch_npu.npu_mm_all_reduce_base(x.char(), w.char(), hcom, dequant_scale=bias.npu())
    same(y, (total * bias).half())
    same(torch_npu.npu_mm_reduce_scatter_base(x, w, hcom, 3), total[rank : rank + 1].half())
    scales = {"x1_scale": blank(3, 1) + rank, "x2_scale": bias[None].npu()}
    y, rows = torch_npu.npu_all_gather_base_mm(x.char(), w.char(), hcom, 3, **scales)
    same(rows, torch.cat(xs).char())
    same(y, (torch.cat([xs[r] * r for r in RANKS]) @ ws[rank] * bias).bfloat16())
    y = torch_npu.npu_mm_all_reduce_base(x, w.requires_grad_(), hcom)
    same(y.detach(), total.half())
    with pytest.raises(RuntimeError, match="no derivative"):
        y.sum().backward()
    with pytest.raises(ValueError, match="world_size is 2"):
        torch_npu.npu_mm_reduce_scatter_base(x, w, hcom, 2)
    with pytest.raises(ValueError, match="hcom is 'other'"):
        torch_npu.npu_mm_all_reduce_base(x, w, "other")


def main(rank, store):
    dist.init_process_group(None, f"file://{store}", timedelta(seconds=60), 3, rank)
    torch.npu.set_device(rank)
    nodes = os.environ["OPWIRE_URL"]
    first, (tenants_url, *tokens) = nodes.split(",")[0], sys.argv[2:]
    for url, token in ((first, None), (tenants_url, tokens[rank % 2]), (nodes, None)):
        opwire.connect(url, token)
        if url == first:
            nothing_passes_through_the_client(rank)
            products_with_a_collective(rank)
        reductions(rank)
        movements(rank)
        views_and_narrow_types(rank)
        calls_in_flight_keep_their_order(rank)
        messages(rank)
        a_call_returns_before_the_others_arrive(rank)
        mistakes_raise_on_every_rank(rank)
        other_groups(rank)
        training(rank)
    a_late_rank_is_an_error(rank)
    a_dead_rank_is_an_error(rank)


if __name__ == "__main__":
    # Forking saves each rank the import of PyTorch.
    torch.multiprocessing.start_processes(main, (sys.argv[1],), len(RANKS), start_method="fork")
