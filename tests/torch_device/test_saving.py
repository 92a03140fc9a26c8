"""Storages have made-up addresses, so these run in a process of their own: a fault is a crash."""

from tests.helpers import run_python

PROGRAM = """
import copy, io, pickle
from multiprocessing.reduction import ForkingPickler

import pytest, torch
import opwire.torch

def reloaded(value, zipped=True, **options):
    torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    # From 2.16 on, the older format cannot be loaded with `weights_only`.
    return torch.load(io.BytesIO(file.getvalue()), **{"weights_only": zipped, **options})

for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.complex64):
    host = torch.arange(6).reshape(2, 3).to(dtype)
    x = host.npu()
    for again in (copy.deepcopy, reloaded, lambda value: reloaded(value, zipped=False)):
        whole, column, nothing = again([x, x[:, 1], x[:0]])
        assert whole.is_npu and whole.cpu().equal(host) and nothing.shape == (0, 3)
        column.zero_()
        assert whole.cpu()[1].tolist() == [3, 0, 5] and x.cpu().equal(host)
    assert reloaded(x, map_location="cpu").equal(host)
    for place in ("npu", "npu:0", torch.device("npu"), {"cpu": "npu:0"}):
        moved = reloaded(host, map_location=place)
        assert moved.is_npu and moved.cpu().equal(host)

model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)).npu()
model[1].weight = model[0].weight
for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
    assert twin[0].weight is twin[1].weight and twin[0].weight.is_npu
    assert twin[0].bias.equal(model[0].bias)
    torch.nn.init.zeros_(twin[0].bias)
    twin.load_state_dict(reloaded(model.state_dict()))
    assert twin[0].bias.equal(model[0].bias) and model[0].bias.any()

storage = torch.UntypedStorage([1, 2, 3], device="npu")
assert (storage.device.type, storage[-1], storage.new().nbytes()) == ("npu", 3, 0)
assert storage.resize_(8).tolist()[:3] == [1, 2, 3] and storage.resize_(2).tolist() == [1, 2]
storage.byteswap(torch.int16)
assert list(storage.clone()) == [2, 1]
torch.accelerator.empty_host_cache()

for refused in (
    lambda: reloaded(host, map_location="npu:1"),
    lambda: torch.UntypedStorage(1, device="npu:1"),
    lambda: torch.UntypedStorage(-1, device="npu"),
    lambda: storage[:1],
    lambda: ForkingPickler.dumps(x),
    x.pin_memory,
):
    pytest.raises(RuntimeError, refused)
x.untyped_storage().resize_(0)
pytest.raises(RuntimeError, x.cpu)
"""


def test_copying_saving_and_loading():
    run_python(PROGRAM)
