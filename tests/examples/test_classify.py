import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import skimage
import torch
from huggingface_hub import hf_hub_download
from PIL import ExifTags, Image

import opwire
from benchmarks.peers.torch_resnet import torch_resnet18
from tests.hub import require_model

SCRIPT = Path(__file__).parents[2] / "examples" / "classify.py"
DATA = Path(skimage.data_dir)
CAT = DATA / "chelsea.png"
PHOTOS = "chelsea.png coffee.png astronaut.png rocket.jpg camera.png coins.png logo.png retina.jpg"


@pytest.fixture(scope="module")
def classify():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SCRIPT.parent)
        return SimpleNamespace(**runpy.run_path(str(SCRIPT)))


@pytest.fixture(scope="module")
def config(classify):
    require_model(classify.MODEL)
    return classify.hub_config(classify.MODEL)["pretrained_cfg"]


def run_script(photo, **env):
    command = [sys.executable, SCRIPT, photo]
    return subprocess.run(
        command, env={**os.environ, **env}, capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize("batch", [1, 8])
def test_logits_match_pytorch(classify, config, remote, batch):
    photos = [classify.read_photo(DATA / name) for name in PHOTOS.split()[:batch]]
    pixels = np.array([classify.preprocess(photo, config) for photo in photos], order="C")
    weights = hf_hub_download(classify.MODEL, "model.safetensors")
    peer = torch_resnet18()
    peer.load_state_dict(safetensors.torch.load_file(weights))
    with torch.inference_mode():
        expected = peer(torch.from_numpy(pixels)).numpy()

    logits = classify.resnet18(opwire.asarray(pixels), opwire.load(weights)).numpy()

    assert logits.shape == (batch, 1000)
    print(f"largest difference: {np.abs(logits - expected).max():.1e}")
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)


@pytest.mark.usefixtures("config")
def test_script_names_the_cat():
    result = run_script(CAT)
    assert result.returncode == 0, result.stderr
    lines = result.stdout.splitlines()
    assert len(lines) == 5
    assert " cat" in lines[0]


@pytest.mark.usefixtures("config")
def test_script_uses_the_named_server(server):
    result = run_script(CAT, OPWIRE_URL=server.url, OPWIRE_TOKEN="not its token")
    assert "Error: the token is wrong" in result.stderr


def test_script_names_a_file_that_is_no_photo():
    assert f"{SCRIPT} cannot be read as a photo" in run_script(SCRIPT).stderr


def test_photos_are_read_as_a_viewer_shows_them(classify, tmp_path):
    def reread(image, name="photo.png", **options):
        image.save(tmp_path / name, **options)
        return np.asarray(classify.read_photo(tmp_path / name))

    rgb = skimage.data.chelsea()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    np.testing.assert_array_equal(reread(Image.fromarray(np.rot90(rgb)), exif=exif), rgb)

    grey = rgb[..., 0]
    as_rgb = np.dstack([grey] * 3)
    np.testing.assert_array_equal(reread(Image.fromarray(grey)), as_rgb)
    for name in ("deep.png", "deep.tiff", "deep.pgm"):
        np.testing.assert_array_equal(reread(Image.fromarray(grey * np.uint16(257)), name), as_rgb)

    opaque = grey[..., None] > 128
    rgba = np.dstack([rgb, opaque * np.uint8(255)])
    np.testing.assert_array_equal(reread(Image.fromarray(rgba)), np.where(opaque, rgb, 255))

    palette = Image.fromarray(rgb).quantize(16)
    colours = np.reshape(palette.getpalette(), (-1, 3))
    colours[3] = 255
    np.testing.assert_array_equal(reread(palette, transparency=3), colours[np.asarray(palette)])


def test_preprocessing_crops_the_centre_and_normalises(classify, config):
    wide = np.zeros((300, 900, 3), np.uint8)
    wide[:, 300:600] = (255, 0, 51)
    pixels = classify.preprocess(Image.fromarray(wide), config)
    colour = (np.array([1, 0, 0.2]) - config["mean"]) / config["std"]
    np.testing.assert_allclose(pixels, np.tile(colour[:, None, None], (224, 224)), atol=1e-6)
