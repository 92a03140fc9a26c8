"""Programs for distributed.py, written as for Ascend or CUDA. Each checks itself on the CPU."""

# ruff: noqa: PLC0415  (each program loads only what it uses)

import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

STEPS, BATCH = 4, 8


def model(norm=nn.LayerNorm):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), norm(16), nn.GELU(), nn.Linear(16, 3))


def batches(rank=0, ranks=1):
    generator = torch.Generator().manual_seed(1)
    for _ in range(STEPS):
        x, y = (torch.randn(BATCH, n, generator=generator) for n in (6, 3))
        yield x.chunk(ranks)[rank], y.chunk(ranks)[rank]


def train(net, data, device="cpu", optimizer=None, backward=torch.Tensor.backward):
    optimizer, losses = optimizer or torch.optim.AdamW(net.parameters(), 0.01), []
    for x, y in data:
        optimizer.zero_grad()
        backward(loss := (net(x.to(device)) - y.to(device)).square().mean())
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def check(name, losses, reference=None):
    if dist.is_initialized():
        dist.all_reduce(losses, dist.ReduceOp.AVG)
    torch.testing.assert_close(losses.cpu(), train(reference or model(), batches()))
    print(name, "on", losses.device, [round(x, 6) for x in losses.tolist()], flush=True)


def own_batches():
    if not dist.is_initialized():
        dist.init_process_group("hccl")
        torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    return batches(dist.get_rank(), dist.get_world_size())


def documented():
    page = (Path(__file__).parents[2] / "docs/distributed.md").read_text("utf-8")
    exec(page.split("```py\n")[1].split("```")[0], {})


def ddp():
    data = own_batches()
    check("DDP", train(nn.parallel.DistributedDataParallel(model().npu()), data, "npu"))
    net = nn.SyncBatchNorm.convert_sync_batchnorm(model(nn.BatchNorm1d)).npu()
    net = nn.parallel.DistributedDataParallel(
        net, find_unused_parameters=True, gradient_as_bucket_view=True
    )
    check("SyncBatchNorm", train(net, own_batches(), "npu"), model(nn.BatchNorm1d))
    net = torch.compile(nn.parallel.DistributedDataParallel(model().npu()))
    check("compiled DDP", train(net, own_batches(), "npu"))


def fsdp2():
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.fsdp import fully_shard

    def sharded():
        net = model()
        for part in (net[0], net[3], net):
            fully_shard(part)
        return net

    data, net = own_batches(), sharded()
    check("FSDP2", train(net, data, "npu"))
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        checkpoint.save(net.state_dict(), checkpoint_id=folder[0])
        checkpoint.load(loaded := sharded().state_dict(), checkpoint_id=folder[0])
        for name, x in net.state_dict().items():
            assert loaded[name].full_tensor().equal(x.full_tensor())


def tensor_parallel():
    from torch.distributed.tensor import parallel

    def plain():
        return model(lambda _: nn.Identity())

    own_batches()
    mesh = dist.init_device_mesh("npu", (dist.get_world_size(),))
    plan = {"0": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
    net = parallel.parallelize_module(plain(), mesh, plan)
    check("tensor parallel", train(net, batches(), "npu"), plain())


def nccl():
    from torch.distributed.fsdp import fully_shard

    rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group(backend="nccl", device_id=torch.device("cuda", rank))
    net = nn.parallel.DistributedDataParallel(model().to(rank), [rank], f"cuda:{rank}")
    check("DDP for CUDA", train(net, own_batches(), "cuda"))
    net = fully_shard(model().cuda(), mesh=dist.init_device_mesh("cuda", (2,)))
    check("FSDP2 for CUDA", train(net, own_batches(), "cuda"))
    dist.barrier(dist.new_group(backend="nccl"))


def accelerated():
    from accelerate import Accelerator

    accelerator, net = Accelerator(), model()
    assert accelerator.num_processes == 2 and accelerator.device.index == dist.get_rank()
    net, optimizer = accelerator.prepare(net, torch.optim.AdamW(net.parameters(), 0.01))
    losses = train(net, own_batches(), accelerator.device, optimizer, accelerator.backward)
    assert accelerator.gather(losses).shape == (2 * STEPS,)
    check("accelerate", losses)


def trainer():
    from transformers import Trainer, TrainingArguments

    class Scored(nn.Sequential):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}

    x, y = next(batches())
    with tempfile.TemporaryDirectory() as folder:
        schedule = {"learning_rate": 0.01, "lr_scheduler_type": "constant", "max_steps": STEPS}
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH // 2,
            max_grad_norm=0.5,
            logging_steps=1,
            **schedule,
        )
        rows = [{"x": a, "labels": b} for a, b in zip(x, y, strict=True)]
        (run := Trainer(Scored(*model()), arguments, train_dataset=rows)).train()
    assert arguments.world_size == 2 and arguments.device.type == "npu"
    losses = torch.tensor([step["loss"] for step in run.state.log_history[:STEPS]])
    net = model()
    optimizer = torch.optim.AdamW(net.parameters(), 0.01, weight_decay=0)
    torch.testing.assert_close(losses, train(net, [(x, y)] * STEPS, optimizer=optimizer))
    print("Trainer", losses.tolist(), flush=True)


def spread():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8}
    net = LlamaForCausalLM(LlamaConfig(vocab_size=1000, num_hidden_layers=12, **sizes))
    prompt, options = torch.arange(3, 11)[None], {"max_new_tokens": 12, "do_sample": False}
    expected = net.generate(prompt, **options)
    assert all(net.get_memory_footprint() > torch.npu.mem_get_info(n)[1] for n in range(2))
    with tempfile.TemporaryDirectory() as folder:
        net.save_pretrained(folder)
        net = LlamaForCausalLM.from_pretrained(folder, device_map="auto")
        assert set(net.hf_device_map.values()) == {0, 1}, net.hf_device_map
        assert net.generate(prompt.to(net.device), **options).cpu().equal(expected)
    print("bytes on each device:", [torch.npu.memory_allocated(n) for n in range(2)], expected)


def data_parallel():
    check("DataParallel", train(nn.DataParallel(model().npu()), batches(), "npu"))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
    if dist.is_initialized():
        dist.destroy_process_group()
