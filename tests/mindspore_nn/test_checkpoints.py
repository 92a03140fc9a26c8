import numpy as np
import pytest

from opwire import mindspore as ms
from opwire.mindspore import Tensor, nn
from opwire.mindspore.train import ckpt_format

# What MindSpore 2.10 writes for {"w": [[1., 2.]], "n": 7, "s": "hi"} with `crc_check`.
REAL = bytes.fromhex(
    "0a1c0a01771217080108021207466c6f617433321a080000803f000000400a160a016e12111205496e7436341a"
    "0807000000000000000a160a01731211080012037374721a0868000000690000006372635f6e756d0000000000"
    "00f642d07c"
)


def network(width=3):
    return nn.SequentialCell(nn.Dense(2, 3), nn.BatchNorm1d(3), nn.Dense(3, width))


def values(cell):
    return {x.name: x.tolist() for x in cell.get_parameters()}


def test_reads_mindspores_file_and_writes_the_same_values(tmp_path):
    (path := tmp_path / "real.ckpt").write_bytes(REAL)
    found = ms.load_checkpoint(path, crc_check=True)
    assert (found["w"].tolist(), found["n"].tolist(), found["s"]) == ([[1, 2]], 7, "hi")
    ms.save_checkpoint({"w": found["w"]}, path, append_dict={"n": 7, "s": "hi"})
    assert path.read_bytes().endswith(REAL[:-17])
    path.write_bytes(REAL.replace(b"\x80\x3f", b"\x80\x3e"))
    with pytest.raises(ValueError, match="checksum"):
        ms.load_checkpoint(path, crc_check=True)
    path.write_bytes(REAL[:26])
    with pytest.raises(ValueError, match="w is cut short"):
        ms.load_checkpoint(path)


@pytest.mark.parametrize("format", ["ckpt", "safetensors"])
def test_every_dtype_and_shape_comes_back(tmp_path, format, monkeypatch):
    monkeypatch.setattr(ckpt_format, "_SLICE_BYTES", 16)
    saved = {
        f"é{dtype}{shape}": Tensor(np.arange(np.prod(shape)).reshape(shape)).astype(dtype).T
        for dtype in (ms.bool_, ms.uint8, ms.int64, ms.bfloat16, ms.float32)
        for shape in [(), (0,), (1,), (5, 3)]
    }
    ms.save_checkpoint(saved, tmp_path / "all", format=format, crc_check=True)
    found = ms.load_checkpoint(tmp_path / f"all.{format}", crc_check=True)
    assert {k: repr(x.value()) for k, x in found.items()} == {k: repr(x) for k, x in saved.items()}


@pytest.mark.parametrize("format", ["ckpt", "safetensors"])
def test_a_file_cut_anywhere_is_refused_and_changes_nothing(tmp_path, format):
    ms.save_checkpoint(network(), path := tmp_path / f"net.{format}", format=format)
    whole, net = path.read_bytes(), network()
    before = values(net)
    header = whole.index(b"]") + 1 if format == "ckpt" else 8 + int.from_bytes(whole[:8], "little")
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"[012]\.[a-z]" if size >= header else "cannot load"):
            ms.load_checkpoint(path, net)
    assert values(net) == before


def test_a_shape_that_differs_is_named_and_changes_nothing(tmp_path):
    ms.save_checkpoint(network(4), path := tmp_path / "wide.ckpt")
    before = values(net := network())
    with pytest.raises(RuntimeError, match=r"2.weight has shape \(3, 3\) .* and \(4, 3\)"):
        ms.load_checkpoint(path, net)
    assert values(net) == before


def test_a_prefix_is_looked_past_and_the_rest_is_reported():
    source, net = network(), network()
    saved = {f"backbone.{x.name}": x for x in source.get_parameters() if x.name != "2.bias"}
    assert ms.load_param_into_net(net, saved | {"step": Tensor(1)}) == (["2.bias"], ["step"])
    assert net[2].weight.tolist() == source[2].weight.tolist()
    assert len(ms.load_param_into_net(net, saved, strict_load=True)[0]) == 8


def test_crc_check_refuses_mindspores_file_cut_between_parameters(tmp_path):
    (path := tmp_path / "real.ckpt").write_bytes(REAL[:30])
    with pytest.raises(ValueError, match="cut short after w"):
        ms.load_checkpoint(path, crc_check=True)


def save_as_mindspore(parameters, path):
    """Without the list of names that opwire's files begin with."""
    ms.save_checkpoint(parameters, path)
    path.write_bytes(path.read_bytes().partition(b'"]')[2])


@pytest.mark.parametrize("count", range(1, 8))
def test_mindspores_file_cut_between_parameters_is_noticed(tmp_path, caplog, count):
    saved, net = list(network().get_parameters()), network()
    save_as_mindspore(saved[:count], path := tmp_path / "cut.ckpt")
    before, lacking = values(net), saved[count].name
    if lacking in ("1.moving_variance", "1.gamma", "1.beta"):
        with pytest.raises(ValueError, match=f"cut short at {lacking}"):
            ms.load_param_into_net(net, ms.load_checkpoint(path))
        assert values(net) == before
    else:
        ms.load_checkpoint(path, net)
        assert f"ends before {lacking}. Its file may be cut short" in caplog.text


def test_a_part_that_was_chosen_on_purpose_is_not_taken_for_a_cut(tmp_path, caplog):
    saved = list(network().get_parameters())
    save_as_mindspore(saved, whole := tmp_path / "whole.ckpt")
    ms.save_checkpoint(saved[:3], part := tmp_path / "part.ckpt")
    for chosen in (dict(list(ms.load_checkpoint(whole).items())[:3]), ms.load_checkpoint(part)):
        ms.load_param_into_net(net := network(), chosen)
        assert net[0].weight.tolist() == saved[0].tolist()
    assert "cut short" not in caplog.text


@pytest.mark.parametrize("prefix", ["", "network."])
def test_a_deleted_weight_is_not_replaced_by_its_optimiser_state(prefix):
    net = nn.SequentialCell(nn.Dense(1, 1, has_bias=False), nn.Dense(1, 1, "ones", has_bias=False))
    names = [f"{prefix}0.weight", f"moments.{prefix}0.weight", f"moments.{prefix}1.weight"]
    stored = {name: ms.Parameter([[float(n + 5)]]) for n, name in enumerate(names)}
    assert ms.load_param_into_net(net, stored)[0] == ["1.weight"]
    assert values(net) == {"0.weight": [[5]], "1.weight": [[1]]}
