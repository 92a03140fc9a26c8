"""A program that knows only CUDA. `test_cuda_programs.py` runs it under `opwire run --cuda`."""

import io
import logging
import pickle

import pytest
import torch
from torch import nn


def saved(value):
    torch.save(value, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def mixed(x):
    with torch.autocast("cuda", torch.bfloat16):
        assert x.is_cuda and torch.cuda.is_available() and torch.is_autocast_enabled()
        y = x @ x
    return y + torch.ones(2, device="cuda").to(y) + torch.ones_like(y).cuda()


x = torch.ones(2, 2).cuda()
made = [
    torch.fft.fftfreq(4, device="cuda"),
    torch.ones(1).type("torch.cuda.HalfTensor"),
    torch.ones(1).type(torch.cuda.LongTensor),
    torch.load(saved(torch.ones(1)), map_location=lambda storage, _: storage.cuda()),
    nn.LazyLinear(2).to("cuda")(x),
    nn.DataParallel(nn.Linear(2, 2)).cuda()(x.cpu()),
]
assert all(y.device.type == "npu" for y in made)
assert torch.load(saved(x), map_location={"cuda:0": "cpu"}).is_cpu
assert torch.empty_like(x, device="cpu", pin_memory=True).is_pinned()
assert torch.cuda.get_device_capability("cuda:0") == (torch.cuda.get_device_properties(0).major, 0)
assert all(pickle.loads(pickle.dumps(f)) is f for f in (torch.as_tensor, torch.Tensor.to))
assert torch.bfloat16 in torch.accelerator.get_device_capability()["supported_dtypes"]

state = torch.cuda.random.get_rng_state()
drawn = torch.rand(3, device="cuda")
torch.cuda.default_generators[0].set_state(state)
assert torch.rand(3, device="cuda").equal(drawn)

with torch.cuda.StreamContext(stream := torch.cuda.Stream()):
    assert torch.cuda.current_stream() == stream
torch.Event("cuda").record()
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
    assert torch.cuda.nvtx.range_push("product") == 0
    x @ x
    assert torch.cuda.nvtx.range_pop() == 0
assert {"product", "matmul"} <= {row.key for row in profile.key_averages()}
with pytest.raises(torch.cuda.OutOfMemoryError, match="CUDA out of memory"):
    torch.rand(2**31, device="cuda")[0].item()

(log := logging.getLogger("opwire.torch")).setLevel("INFO")
log.addHandler(logging.StreamHandler(uncompiled := io.StringIO()))
y = torch.compile(mixed, fullgraph=True)(x)
assert y.dtype is torch.bfloat16 and y.tolist() == [[4, 4], [4, 4]]
assert not uncompiled.getvalue()
