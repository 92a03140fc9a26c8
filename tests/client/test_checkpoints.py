"""Sharded safetensors, chosen keys, and metadata, against safetensors' own files."""

import json

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import opwire

pytestmark = pytest.mark.usefixtures("embedded")

FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
INDEX = "model.safetensors.index.json"
WHOLE = {"a": [1], "b": [2], "c": [3]}


def write(path, **values):
    safetensors.numpy.save_file({key: np.array([x]) for key, x in values.items()}, path)


def write_index(folder, **weight_map):
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def loaded(path, **options):
    return {key: x.tolist() for key, x in opwire.load(path, **options).items()}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    write(folder / FIRST, a=1, c=3)
    write(folder / SECOND, b=2)
    write_index(folder, a=FIRST, b=SECOND, c=FIRST)
    (folder / f"._{FIRST}").write_text("macOS's notes")
    return folder


def test_by_index_or_by_folder(folder):
    write(folder / "consolidated.safetensors", other=0)
    assert loaded(folder / INDEX) == loaded(folder) == WHOLE
    (folder / INDEX).unlink()
    with pytest.raises(ValueError, match="several checkpoints, such as consolidated"):
        opwire.load(folder)
    (folder / "consolidated.safetensors").unlink()
    assert loaded(folder) == WHOLE
    write(folder / SECOND, a=4)
    with pytest.raises(ValueError, match="'a' is in both"):
        opwire.load(folder)
    (folder / SECOND).unlink()
    with pytest.raises(FileNotFoundError, match="only 1 of 2 shards"):
        opwire.load(folder)
    (folder / FIRST).rename(folder / "model.SAFETENSORS")
    assert loaded(folder) == {"a": [1], "c": [3]}
    with pytest.raises(FileNotFoundError, match=r"has no \.safetensors file"):
        opwire.load(folder.parent)


def test_a_model_caches_links_are_followed(folder):
    for name in (FIRST, INDEX):
        (folder / name).symlink_to((folder / name).rename(folder.parent / f"blob{len(name)}"))
    assert loaded(folder) == loaded(folder / INDEX) == WHOLE


def test_an_index_stays_in_its_folder(folder):
    write(outside := folder.parent / "x.safetensors", a=9)
    names = "../x.safetensors a/../../x.safetensors ..\\x.safetensors C:x.safetensors x.npy"
    for name in (str(outside), *names.split(), ""):
        write_index(folder, a=name)
        with pytest.raises(ValueError, match=r"expected a \.safetensors file in its folder"):
            opwire.load(folder)


def test_a_wrong_index_is_named(folder):
    write_index(folder, a=SECOND)
    with pytest.raises(ValueError, match=f"{SECOND} has no tensor named 'a'"):
        opwire.load(folder)
    (folder / INDEX).write_text("[]")
    with pytest.raises(ValueError, match=f"{INDEX} is not an index"):
        opwire.load(folder)


def test_keys_need_only_their_own_shards(folder):
    (folder / SECOND).unlink()
    assert list(loaded(folder, keys=iter("ca")).items()) == [("c", [3]), ("a", [1])]
    assert loaded(folder, keys=[]) == {}
    with pytest.raises(FileNotFoundError, match=SECOND):
        opwire.load(folder)
    with pytest.raises(ValueError, match=r"no tensor named 'd'; it has \['a', 'b', 'c'\]"):
        opwire.load(folder, keys=["d"])
    with pytest.raises(TypeError, match="expected a list of names"):
        opwire.load(folder, keys="a")


def test_keys_pass_over_what_cannot_be_read(tmp_path):
    np.savez(tmp_path / "t.npz", x=[1, 2], names=["cat", "dog"], objects=np.array([{}]))
    assert loaded(tmp_path / "t.npz", keys=["x"]) == {"x": [1, 2]}
    np.save(tmp_path / "t.npy", [1])
    with pytest.raises(TypeError, match="one tensor with no name"):
        opwire.load(tmp_path / "t.npy", keys=["t"])


@pytest.mark.parametrize(
    "entries",
    [
        [("U8", [3], [0, 4])],
        [("U8", [2], [0, 2])],
        [("U8", [4], [0, 4]), ("U8", [2], [2, 4])],
        [("U8", [-2, -2], [0, 4])],
        [("U8", [2**40], [0, 2**40])],
    ],
)
def test_a_header_that_does_not_fit_its_bytes(tmp_path, entries):
    fields = ("dtype", "shape", "data_offsets")
    header = json.dumps({n: dict(zip(fields, x, strict=True)) for n, x in enumerate(entries)})
    path = tmp_path / "t.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + bytes(4))
    with pytest.raises(ValueError, match="cut short, damaged"):
        opwire.load(path)


def test_metadata(tmp_path):
    path, tensors = tmp_path / "t.safetensors", {"x": np.ones(1)}
    opwire.save(path, tensors, metadata={"format": "pt", "größe": '"1"'})
    for target, metadata in ((path, {"step": 3}), (path, "pt"), (tmp_path / "t.npz", {})):
        with pytest.raises(TypeError, match="metadata"):
            opwire.save(target, tensors, metadata=metadata)
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata() == {"format": "pt", "größe": '"1"'}


def test_a_mistyped_folder_is_not_found(tmp_path):
    with pytest.raises(FileNotFoundError, match="chekpoint"):
        opwire.load(tmp_path / "chekpoint")
