"""Models from transformers on the device "npu". Its time includes moving inputs and outputs."""

from functools import partial

import torch

from benchmarks.harness import OPWIRE, Contenders, Row, Rows, normal
from benchmarks.peers.local import PYTORCH, eager


def model(name: str, kind: str, *shape: int) -> Contenders:
    # Importing these takes seconds, and the second changes PyTorch for the whole process.
    import transformers  # noqa: PLC0415

    import opwire.torch  # noqa: F401, PLC0415

    load = partial(getattr(transformers, kind).from_pretrained, name)
    local, remote = load(), load().to("npu")
    given = torch.from_numpy(normal(*shape))
    if local.main_input_name == "input_ids":
        given = (given.abs() * 1000).long()
    return {
        OPWIRE: eager(lambda x: remote(x.to("npu"))[0].cpu(), given),
        PYTORCH: eager(lambda x: local(x)[0], given),
    }


def rows() -> Rows:
    for label, name, kind, shape in (
        ("ResNet-50", "microsoft/resnet-50", "AutoModelForImageClassification", (1, 3, 224, 224)),
        ("MiniLM-L6", "sentence-transformers/all-MiniLM-L6-v2", "AutoModel", (8, 128)),
        ("GPT-2", "openai-community/gpt2", "AutoModelForCausalLM", (1, 128)),
    ):
        problem = f"{label}, {'×'.join(map(str, shape))}"
        yield Row("PyTorch device", problem, partial(model, name, kind, *shape), tolerance=1e-3)
