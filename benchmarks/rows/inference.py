"""Compiled vision and text models, against the faster of OpenVINO and ONNX Runtime.

The peers read the float32 model. OpenVINO can compute it in bfloat16; ONNX Runtime cannot on x86.
"""

from functools import partial

import torch

from benchmarks.harness import OPWIRE, Contenders, Row, Rows
from benchmarks.peers import openvino
from benchmarks.peers.local import ONNX_RUNTIME, onnx_file, onnx_session
from benchmarks.torch_models import FirstOutput, built, compiled, image, minilm, resnet, sentences


def _mobilenet(device: str = "cpu"):
    """With random weights, and batch norms that keep its values and their errors in bounds."""
    model = built("MobileNetV2Model", "cpu").train()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
            torch.nn.init.constant_(layer.bias, 2)
    with torch.no_grad():
        model(image())
    return model.eval().to(device)


_VIT_SMALL = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
MODELS = {
    "ResNet-50, 1×3×224×224": (resnet, image),
    "MobileNetV2, 1×3×224×224": (_mobilenet, image),
    "ViT-S/16, 1×3×224×224": (partial(built, "ViTModel", **_VIT_SMALL), image),
    "MiniLM-L6, 8×128": (minilm, sentences),
}
# Each side rounds bfloat16 in its own places, in every layer.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}


def _contenders(make, make_input, dtype: torch.dtype) -> Contenders:
    model, x = FirstOutput(make("cpu")), make_input()
    with onnx_file(model, {"x": x}) as path:
        session = onnx_session(path)
        theirs = openvino.compiled(path, dtype) if openvino.IS_USABLE else None
    ours, given = compiled(model.to("npu", dtype)), x.to(dtype) if x.is_floating_point() else x
    contenders = {
        OPWIRE: torch.inference_mode()(lambda: ours(given.to("npu")).cpu()),
        ONNX_RUNTIME: lambda: session.run(None, {"x": x.numpy()}),
    }
    return contenders | ({openvino.OPENVINO: partial(theirs, x.numpy())} if theirs else {})


def rows() -> Rows:
    for dtype, tolerance in TOLERANCES.items():
        family = f"model inference in {str(dtype).removeprefix('torch.')}"
        for problem, parts in MODELS.items():
            yield Row(family, problem, partial(_contenders, *parts, dtype), tolerance)
