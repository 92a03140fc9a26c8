"""Models from Hugging Face, unchanged, on a server."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import opwire.torch
from opwire.runtime.batcher import Batcher
from tests.hub import require_model

RESNET, MINILM, GPT2 = (
    "microsoft/resnet-50",
    "sentence-transformers/all-MiniLM-L6-v2",
    "openai-community/gpt2",
)
CLASSES = {
    RESNET: transformers.AutoModelForImageClassification,
    MINILM: transformers.AutoModel,
    GPT2: transformers.AutoModelForCausalLM,
}


class CountReads(TorchDispatchMode):
    """How often a model itself turns a tensor into a Python value."""

    reads = 0

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        self.reads += torch.Tag.data_dependent_output in op.tags
        return op(*args, **kwargs or {})


def load(name, device):
    """In evaluation mode, so with dropout off."""
    require_model(name)
    model = CLASSES[name].from_pretrained(name).to(device)
    assert {p.device.type for p in model.parameters()} == {device}
    return model


def inputs(name, device):
    source = torch.Generator().manual_seed(0)
    if name == RESNET:
        return {"pixel_values": torch.randn(2, 3, 64, 64, generator=source).to(device)}
    mask = torch.ones(2, 8, dtype=torch.int64)
    mask[1, 5:] = 0
    ids = torch.randint(1000, 9000, (2, 8), generator=source)
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


@pytest.mark.parametrize("name", CLASSES)
@torch.no_grad()
def test_outputs_match_the_cpu(remote, name, monkeypatch):
    local = load(name, "cpu")
    with CountReads() as counter:
        expected = local(**inputs(name, "cpu"))[0]
    model, given = load(name, "npu"), inputs(name, "npu")
    waits, wait = [], Batcher.wait
    monkeypatch.setattr(Batcher, "wait", lambda *args: waits.append(1) or wait(*args))

    output = model(**given)[0]

    assert len(waits) == counter.reads
    torch.testing.assert_close(output.cpu(), expected, rtol=0, atol=1e-3)


def test_greedy_generation_gives_the_same_tokens(remote):
    def tokens(device):
        prompt = torch.tensor([[464, 3139, 286, 4881, 318]], device=device)
        options = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 50256}
        model = load(GPT2, device)
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).tolist()

    assert tokens("npu") == tokens("cpu")


@pytest.mark.parametrize("name", CLASSES)
def test_ten_adamw_steps_follow_the_cpu(remote, name):
    def losses(device):
        model, given = load(name, device), inputs(name, device)
        if name == GPT2:  # only the last token's scores are used, and it attends to all the rest
            given |= {"logits_to_keep": 1, "use_cache": False}
            del model.transformer.h[2:]  # its twelve blocks are alike
        labels = torch.tensor([3, 7], device=device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=name != MINILM)
        seen = []
        for _ in range(10):
            output = model(**given)[0]
            loss = torch.nn.functional.cross_entropy(
                output[:, -1] if output.ndim == 3 else output, labels
            )
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            seen.append(loss.item())
        return seen

    expected = losses("cpu")
    assert expected[-1] < expected[0]
    assert losses("npu") == pytest.approx(expected, rel=1e-3, abs=1e-3)
    opwire.synchronize()
