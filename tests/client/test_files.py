import os
import pty
import resource
import subprocess
import sys
import termios
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
import safetensors.torch
import torch

import opwire
from opwire.array_api.catalog import served_functions
from opwire.prims import dtypes

SUFFIXES = (".safetensors", ".npz", ".npy")
NOT_NUMPYS = {"bfloat16", "float8_e4m3fn", "float8_e5m2"}
CANNOT_HOLD = {".safetensors": {"complex128"}, ".npz": NOT_NUMPYS, ".npy": NOT_NUMPYS}
GRID = np.arange(12).reshape(3, 4)

pytestmark = pytest.mark.usefixtures("embedded")


def save_one(path, x):
    opwire.save(path, x if path.suffix.lower() == ".npy" else {"x": x})


def load_one(path):
    loaded = opwire.load(path)
    return (loaded if path.suffix.lower() == ".npy" else loaded["x"]).numpy()


def assert_same(actual, expected):
    assert (actual.dtype.name, actual.shape) == (expected.dtype.name, expected.shape)
    assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("dtype", dtypes.BY_NAME)
def test_each_dtype_comes_back_or_is_refused(tmp_path, suffix, dtype):
    path, array = tmp_path / f"t{suffix}", GRID.astype(dtypes.BY_NAME[dtype])
    if dtype in CANNOT_HOLD[suffix]:
        with pytest.raises(TypeError, match=f"opwire.save: .* {dtype}, .* cannot hold; save to"):
            save_one(path, opwire.asarray(array))
        assert not list(tmp_path.iterdir())
    else:
        save_one(path, opwire.asarray(array))
        assert_same(load_one(path), array)


@pytest.mark.parametrize("suffix", [*SUFFIXES, *map(str.upper, SUFFIXES)])
def test_any_layout_keeps_its_values(tmp_path, suffix):
    path = tmp_path / f"t{suffix}"
    for array in (GRID.T, GRID[::-1, ::2], GRID.astype(">f4"), np.array(2.5), np.ones((0, 3))):
        for x in (array, opwire.asarray(array)):
            save_one(path, x)
            assert_same(load_one(path), array)
    save_one(path, opwire.asarray(GRID).T[1:])
    assert_same(load_one(path), GRID.T[1:])
    assert list(tmp_path.iterdir()) == [path]


def test_large_tensors_go_through_a_server(remote, tmp_path):
    array = np.random.default_rng(0).random((700, 500))
    np.save(tmp_path / "in.npy", np.asfortranarray(array.astype(">f8")))
    opwire.save(tmp_path / "out.npz", {"x": opwire.load(tmp_path / "in.npy")})
    with np.load(tmp_path / "out.npz") as saved:
        np.testing.assert_array_equal(saved["x"], array, strict=True)


def test_compressed_npz_of_other_layouts(tmp_path):
    np.savez_compressed(tmp_path / "t.npz", np.asfortranarray(GRID), big=GRID.astype(">i2"))
    loaded = opwire.load(tmp_path / "t.npz")
    assert_same(loaded["arr_0"].numpy(), GRID)
    assert_same(loaded["big"].numpy(), GRID.astype(np.int16))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_is_exchanged_with_pytorch(tmp_path, dtype):
    path = tmp_path / "t.safetensors"
    safetensors.torch.save_file({"x": torch.tensor([1.5, -448]).to(dtype)}, path)
    opwire.save(path, {"x": opwire.load(path)["x"][::-1]})
    saved = safetensors.torch.load_file(path)["x"]
    assert (saved.dtype, saved.tolist()) == (dtype, [-448, 1.5])


def test_bfloat16_is_exchanged_with_pytorch(tmp_path):
    path, expected = tmp_path / "t.safetensors", torch.tensor([1.5, -3e38], dtype=torch.bfloat16)
    safetensors.torch.save_file({"x": expected}, path, {"format": "pt"})
    opwire.save(path, {"x": -opwire.load(path)["x"]})
    assert torch.equal(safetensors.torch.load_file(path)["x"], -expected)


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_any_name_comes_back(tmp_path, suffix):
    names = ["file", "allow_pickle", "a", "a.npy", "a/b", "/a", "../a", "a/", "", "größe"]
    opwire.save(tmp_path / f"t{suffix}", {name: np.array(n) for n, name in enumerate(names)})
    loaded = opwire.load(tmp_path / f"t{suffix}")
    assert {name: x.item() for name, x in loaded.items()} == {x: n for n, x in enumerate(names)}
    opwire.save(tmp_path / f"t{suffix}", {})
    assert opwire.load(tmp_path / f"t{suffix}") == {}


def test_home_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    opwire.save("~/t.npy", GRID)
    assert_same(np.load(tmp_path / "t.npy"), GRID)
    assert_same(opwire.load("~/t.npy").numpy(), GRID)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_damaged_file_is_named(tmp_path, suffix):
    path = tmp_path / f"t{suffix}"
    with pytest.raises(FileNotFoundError, match=path.name):
        opwire.load(path)
    save_one(path, GRID)
    whole = path.read_bytes()
    for content in (b"<html>Not found</html>", *(whole[:end] for end in range(len(whole)))):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=rf"opwire.load: {path} is cut short.*: \w"):
            opwire.load(path)


def test_no_changed_byte_of_an_npz_changes_its_values(tmp_path):
    path = tmp_path / "t.npz"
    for write in (np.savez, np.savez_compressed):
        write(path, x=GRID, y=-GRID)
        whole = path.read_bytes()
        for position in range(len(whole)):
            changed = bytearray(whole)
            changed[position] ^= 1
            path.write_bytes(changed)
            try:
                loaded = {name: x.tolist() for name, x in opwire.load(path).items()}
            except ValueError as error:
                assert str(path) in str(error)
            else:
                assert loaded == {"x": GRID.tolist(), "y": (-GRID).tolist()}


def test_arrays_after_the_first_are_not_dropped(tmp_path):
    with (tmp_path / "t.npy").open("wb") as file:
        np.save(file, GRID)
        np.save(file, GRID)
    with pytest.raises(ValueError, match="more bytes follow"):
        opwire.load(tmp_path / "t.npy")


def test_foreign_elements_are_refused(tmp_path):
    np.save(tmp_path / "pickle.npy", np.array([{}]))
    np.savez(tmp_path / "pickle.npz", x=np.array([{}]))
    np.savez(tmp_path / "text.npz", x=np.array(["a"]))
    np.save(tmp_path / "void.npy", np.ones(2, dtypes.bfloat16))
    eight_bits = {"x": torch.ones(2).to(torch.float8_e4m3fnuz)}
    safetensors.torch.save_file(eight_bits, tmp_path / "f8.safetensors")
    (tmp_path / "model.pt").touch()
    for name, cause in {
        "pickle.npy": "Object arrays",
        "pickle.npz": "Object arrays",
        "text.npz": "'x' has dtype <U1",
        "void.npy": "as NumPy writes bfloat16",
        "f8.safetensors": "F8_E4M3FNUZ.*pass keys",
        "model.pt": "ends in one of .safetensors",
    }.items():
        with pytest.raises((TypeError, ValueError), match=f"opwire.load: .*{name}.*{cause}"):
            opwire.load(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "tensors", "message"),
    [
        ("t.npy", {"x": GRID}, "expected one tensor"),
        ("t.npz", GRID, "expected a dict"),
        ("t.npz", {1: GRID}, "expected a string"),
        ("t.npz", {"a\0b": GRID}, "cannot name"),
        ("t.safetensors", {"__metadata__": GRID}, "cannot name"),
        ("t.npz", {"x": {"y": GRID}}, "'x' is a dict"),
        ("missing/t.npy", GRID, "No such file.*missing'"),
    ],
)
def test_bad_arguments_to_save(tmp_path, name, tensors, message):
    with pytest.raises((TypeError, ValueError, OSError), match=message):
        opwire.save(tmp_path / name, tensors)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failed_save_leaves_the_old_file(tmp_path, suffix):
    path = tmp_path / f"t{suffix}"
    save_one(path, GRID)
    failed = opwire.take(opwire.ones(3), opwire.asarray([7]))
    with pytest.raises(opwire.IndexOutOfRangeError):
        opwire.save(path, failed if suffix == ".npy" else {"x": GRID + 1, "y": failed})
    assert_same(load_one(path), GRID)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_full_disk_leaves_the_old_file(tmp_path, suffix):
    path = tmp_path / f"t{suffix}"
    save_one(path, GRID)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=f"{path} was not written"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, limits[1]))
        try:
            save_one(path, np.ones(2**16))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same(load_one(path), GRID)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_save_keeps_links_and_permissions(tmp_path, suffix):
    path, link, plain = (tmp_path / f"{stem}{suffix}" for stem in ("t", "link", "plain"))
    plain.touch()
    save_one(path, GRID)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    save_one(link, GRID + 1)
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o640)
    assert_same(load_one(path), GRID + 1)


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_load_holds_one_tensor_at_a_time(remote, tmp_path, suffix):
    array = np.ones(2**24, np.uint8)
    opwire.save(tmp_path / f"t{suffix}", dict.fromkeys("abc", array))
    tracemalloc.start()
    try:
        assert len(opwire.load(tmp_path / f"t{suffix}")) == 3
        assert tracemalloc.get_traced_memory()[1] < 1.5 * array.nbytes
    finally:
        tracemalloc.stop()


def test_load_says_when_the_file_does_not_fit(tmp_path):
    np.savez(tmp_path / "t.npz", *np.ones((8, 2**16)))
    with opwire.connect("embedded", memory_limit="2MiB"), pytest.raises(opwire.OutOfMemoryError):
        opwire.load(tmp_path / "t.npz")


def test_a_server_does_not_offer_its_disk():
    assert not {"load", "save"} & served_functions().keys()


def test_one_bar_in_a_terminal_and_none_in_a_pipe(tmp_path):
    np.savez(tmp_path / "t.npz", *np.ones((3, 2**18)), np.ones(4))
    program = (
        "import opwire, opwire.runtime.progress as progress; progress._QUIET_SECONDS = 0\n"
        "opwire.save('u.npz', opwire.load('t.npz'))"
    )
    command = [sys.executable, "-Werror", "-c", program]
    piped = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    assert piped.stdout + piped.stderr == b""

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    subprocess.run(command, cwd=tmp_path, stderr=terminal, check=True)
    os.close(terminal)
    shown = b""
    with os.fdopen(screen, "rb", buffering=0) as file, suppress(OSError):
        while piece := file.read(4096):
            shown += piece
    lines = [line for line in shown.decode().split("\r") if line.strip()]
    assert {line.split(":")[0] for line in lines} == {"t.npz", "u.npz"}
    assert all("/6.00M" in line for line in lines)
