"""Whole networks. opwire's time includes sending the images and reading the logits."""

from functools import partial

import torch

import opwire
from benchmarks.harness import OPWIRE, Contenders, Row, Rows, normal
from benchmarks.peers.local import PYTORCH, eager
from benchmarks.peers.torch_resnet import torch_resnet18
from examples.resnet import resnet18


def resnet(batch: int) -> Contenders:
    torch.manual_seed(0)
    model, images = torch_resnet18(), normal(batch, 3, 224, 224)
    weights = {name: opwire.asarray(value.numpy()) for name, value in model.state_dict().items()}
    return {
        OPWIRE: lambda: resnet18(opwire.asarray(images), weights).numpy(),
        PYTORCH: eager(model, images),
    }


def rows() -> Rows:
    for batch in (1, 8):
        yield Row("model", f"ResNet-18, batch {batch}", partial(resnet, batch))
