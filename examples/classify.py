"""Name what a photo shows, with ResNet-18 running on an opwire server.

    pip install '.[examples]'
    python examples/classify.py PHOTO

It uses the server at OPWIRE_URL, or else starts one. The first run downloads 47 MB of weights.
"""

import json
from pathlib import Path
from typing import Any

import click
import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from resnet import resnet18
from serving import server_context

import opwire

MODEL = "timm/resnet18.a1_in1k"
# The model's own configuration has no class names. This one's lists the same thousand.
NAMES_FROM = "microsoft/resnet-50"


def hub_config(repository: str) -> dict[str, Any]:
    return json.loads(Path(hf_hub_download(repository, "config.json")).read_bytes())


def read_photo(path: Path) -> Image.Image:
    """The photo as a viewer shows it: upright, 8-bit RGB, and white where it is transparent."""
    with Image.open(path) as opened:
        photo = ImageOps.exif_transpose(opened)
    if photo.mode.startswith("I"):  # 16-bit grey, which `convert` would clip at 255
        photo = Image.fromarray(np.rint(np.asarray(photo).clip(0, 65535) / 257).astype(np.uint8))
    elif photo.mode == "F":
        raise ValueError("its pixels are floating-point, with no set range; save it as PNG")
    photo = photo.convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo).convert("RGB")


def preprocess(photo: Image.Image, config: dict[str, Any]) -> np.ndarray:
    """Scale the shorter side, crop the centre and normalise, to a (3, H, W) array."""
    side = config["input_size"][-1]
    shorter = int(side / config["crop_pct"])
    width, height = (extent * shorter // min(photo.size) for extent in photo.size)
    photo = photo.resize((width, height), Image.Resampling[config["interpolation"].upper()])
    left, top = round((width - side) / 2), round((height - side) / 2)
    pixels = np.asarray(photo.crop((left, top, left + side, top + side))) / 255
    return ((pixels - config["mean"]) / config["std"]).astype(np.float32).transpose(2, 0, 1)


@click.command()
@click.argument("photo", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(photo: Path) -> None:
    """Print the five ImageNet classes that PHOTO most likely shows."""
    try:
        upright = read_photo(photo)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise click.ClickException(f"{photo} cannot be read as a photo: {error}") from None
    pixels = preprocess(upright, hub_config(MODEL)["pretrained_cfg"])
    names = hub_config(NAMES_FROM)["id2label"]
    try:
        with server_context():
            weights = opwire.load(hf_hub_download(MODEL, "model.safetensors"))
            logits = resnet18(opwire.asarray(pixels[None]), weights)
            probabilities = opwire.nn.softmax(logits[0]).numpy()
    except opwire.OpwireError as error:
        raise click.ClickException(str(error)) from None
    for index in np.argsort(-probabilities)[:5]:
        click.echo(f"{probabilities[index]:6.1%}  {names[str(index)]}")


if __name__ == "__main__":
    main()
