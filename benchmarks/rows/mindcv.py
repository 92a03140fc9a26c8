"""Models of mindcv on one 224×224 picture, beside real MindSpore and beside PyTorch on "npu".

There are rows only under `opwire run --mindspore 2`, with a checkout of mindcv on PYTHONPATH.
Those beside MindSpore also need MINDSPORE_PYTHON, an interpreter that has it and tqdm.
"""

import importlib
import math
import os
import subprocess
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from benchmarks.harness import OPWIRE, Contenders, Row, Rows, SelfTimed, normal
from benchmarks.peers import mindcv_worker
from benchmarks.peers.real_mindspore import PYTHON
from benchmarks.torch_models import compiled
from opwire import mindspore as ms

PICTURE = normal(1, 3, 224, 224)
# Each model, and the class and settings of the same network in transformers.
MODELS = {
    "resnet18": (
        "ResNet",
        {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]},
    ),
    "mobilenet_v2_100": ("MobileNetV2", {"tf_padding": False}),
    "convnextv2_atto": ("ConvNextV2", {"depths": [2, 2, 6, 2], "hidden_sizes": [40, 80, 160, 320]}),
    "vit_b_32_224": ("ViT", {"patch_size": 32}),
    "swin_tiny": ("Swin", {}),
}


@cache
def recorded() -> TemporaryDirectory[str]:
    folder = TemporaryDirectory()
    np.save(Path(folder.name, "picture.npy"), PICTURE)
    # `opwire run` put its own `mindspore` on the path.
    paths = [x for x in os.environ["PYTHONPATH"].split(os.pathsep) if "stand_ins" not in x]
    subprocess.run(
        [PYTHON, "-P", mindcv_worker.__file__, folder.name, *MODELS],
        env=os.environ | {"GLOG_v": "3", "PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        check=True,
    )
    return folder


def network_of(name: str) -> Any:
    return importlib.import_module("mindcv").create_model(name).set_train(False)


def beside_mindspore(name: str) -> Contenders:
    stem, network = Path(recorded().name, name), network_of(name)
    ms.load_checkpoint(stem, network)
    theirs = dict(np.load(f"{stem}.npz"))
    peer = SelfTimed(lambda: theirs["logits"], lambda: float(theirs["seconds"]), whole_turn=True)
    return {OPWIRE: lambda: network(ms.Tensor(PICTURE)).asnumpy(), "MindSpore": peer}


def beside_npu(name: str) -> Contenders:
    importlib.import_module("opwire.torch")
    transformers, (kind, settings) = importlib.import_module("transformers"), MODELS[name]
    config = getattr(transformers, f"{kind}Config")(num_labels=1000, **settings)
    twin = getattr(transformers, f"{kind}ForImageClassification")(config).eval().to("npu")
    network = network_of(name)
    sizes = sum(x.size for x in network.trainable_params()), twin.num_parameters()
    assert math.isclose(*sizes, rel_tol=1e-3), f"{name}: the networks have {sizes} parameters"
    ours, theirs, picture = ms.jit(network), compiled(twin), torch.from_numpy(PICTURE)
    return {
        OPWIRE: lambda: ours(ms.Tensor(PICTURE)).asnumpy(),
        '"npu" compiled': torch.inference_mode()(lambda: theirs(picture.to("npu"))[0].cpu()),
    }


def rows() -> Rows:
    for name in MODELS if find_spec("mindcv") and find_spec("mindspore") else ():
        if PYTHON:
            yield Row("mindcv as written", name, partial(beside_mindspore, name), tolerance=1e-3)
        # The two have weights of their own, so only their sizes and shapes are compared.
        yield Row("mindcv under jit", name, partial(beside_npu, name), tolerance=math.inf)
