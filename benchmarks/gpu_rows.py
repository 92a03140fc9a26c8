"""A server on a GPU, beside eager PyTorch on the same card. Neither may use TF32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import opwire
from benchmarks.harness import OPWIRE, Contenders, Row, Rows, normal
from benchmarks.peers.local import PYTORCH, eager
from benchmarks.plain_models import compiled_gpt2, compiled_resnet50, decoded, gpt2_step, resnet50
from benchmarks.rows.fusion import chain_of_eight
from benchmarks.rows.kernels import size
from benchmarks.rows.torch_device import per_pass
from opwire import nn

SAME_CODE = "PyTorch, same code"
TOKENS = 64


def waited(function: Callable[..., Any], operands: list[Any], calls: int, wait: Any) -> Any:
    def run() -> Any:
        for _ in range(calls):
            result = function(*operands)
        wait()
        return result

    return per_pass(run, calls)


def kernel(ours: Any, theirs: Any, shapes: Any, dtype: str, calls: int, card: str) -> Contenders:
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    remote = [opwire.asarray(x).astype(dtype) for x in arrays]
    local = [torch.from_numpy(x).to(card, getattr(torch, dtype)) for x in arrays]
    return {
        OPWIRE: waited(ours, remote, calls, opwire.synchronize),
        PYTORCH: waited(theirs, local, calls, partial(torch.cuda.synchronize, card)),
    }


def untrained(kind: str, card: str) -> Any:
    """transformers' default configurations are ResNet-50 and GPT-2, so nothing is downloaded."""
    import transformers  # noqa: PLC0415

    torch.manual_seed(0)
    model = getattr(transformers, kind)
    return model(model.config_class(num_labels=1000)).eval().to(card)


def resnet(card: str, peer: str) -> Contenders:
    """The image is resident, and the logits are read."""
    model, image = untrained("ResNetForImageClassification", card), normal(1, 3, 224, 224)
    plain = partial(resnet50, F, model.state_dict())
    theirs = plain if peer == SAME_CODE else lambda x: model(x).logits
    return {
        OPWIRE: partial(compiled_resnet50(model), opwire.asarray(image)),
        peer: eager(lambda x: theirs(x).cpu(), torch.from_numpy(image).to(card)),
    }


def gpt2(card: str, peer: str) -> Contenders:
    model, state = untrained("GPT2LMHeadModel", card), {}
    held = torch.zeros(12, 2, 12, TOKENS, 64).to(card), torch.arange(TOKENS).to(card)
    plain = partial(gpt2_step, F, model.state_dict(), *held)

    def theirs(token: int, position: int) -> Any:
        if peer == SAME_CODE:
            return plain(*torch.tensor([[token], [position]], device=card))
        past = state["past"] if position else None
        output = model(torch.tensor([[token]], device=card), past_key_values=past)
        state["past"] = output.past_key_values
        return output.logits.argmax(-1)

    return {
        OPWIRE: per_pass(compiled_gpt2(model, TOKENS), TOKENS),
        peer: per_pass(eager(decoded, theirs, TOKENS), TOKENS),
    }


def rows(card: str) -> Rows:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    product = opwire.matmul, torch.matmul
    same, pointwise = ([partial(f.conv2d, padding=p) for f in (nn, F)] for p in (1, 0))
    chain = [partial(chain_of_eight, xp) for xp in (opwire, torch)]
    for family, functions, shapes, dtype in (
        ("matmul", product, [(4096, 4096)] * 2, "float32"),
        ("matmul", product, [(5001, 3003), (3003, 4099)], "float32"),
        ("matmul", product, [(8192, 8192)] * 2, "bfloat16"),
        ("conv", same, [(64, 256, 56, 56), (256, 256, 3, 3)], "float32"),
        ("conv", same, [(64, 256, 56, 56), (256, 256, 3, 3)], "float16"),
        ("conv", pointwise, [(128, 1024, 28, 28), (512, 1024, 1, 1)], "float32"),
        ("chain of 8", chain, [(2**24,)] * 2, "float32"),
        ("chain of 8", chain, [(2**26,)] * 2, "float32"),
    ):
        for calls, waiting in ((1, "each waited for"), (20, "20 to a wait")):
            problem = f"{' and '.join(map(size, shapes))}, {dtype}, {waiting}"
            prepare = partial(kernel, *functions, shapes, dtype, calls, card)
            yield Row(family, problem, prepare, 1e-4 if dtype == "float32" else 1e-2)
    for peer in ("transformers", SAME_CODE):
        yield Row("compiled", "ResNet-50, 1×3×224×224", partial(resnet, card, peer), 1e-3)
        yield Row("compiled", f"GPT-2, each of {TOKENS} tokens", partial(gpt2, card, peer))
