"""How often a model waits for the server. Over a long link, that is what it loses."""

import pytest
import torch
import transformers

import opwire.torch  # noqa: F401
from opwire.runtime.batcher import Batcher

SMALL = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 16, "vocab_size": 50}


@pytest.fixture
def trips(remote, monkeypatch):
    """Counts the round trips of a function's second run."""
    made = []

    def count(owner, name):
        usual = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: made.append(name) or usual(*args))

    count(Batcher, "reply_to")
    count(remote.transport, "upload")
    count(remote.transport, "download")

    def of(run):
        run()
        made.clear()
        run()
        return len(made)

    return of


def bert():
    config = transformers.BertConfig(intermediate_size=32, **SMALL)
    return transformers.BertForSequenceClassification(config).to("npu")


def test_an_image_takes_one(trips):
    config = transformers.ResNetConfig(depths=[1, 1], hidden_sizes=[8, 16], embedding_size=8)
    model = transformers.ResNetForImageClassification(config).eval().to("npu")
    image = torch.randn(1, 3, 224, 224)
    assert trips(lambda: model(image.to("npu")).logits.cpu()) == 1


def test_masked_sentences_take_two(trips):
    model, ids = bert().eval(), torch.ones(2, 8, dtype=torch.int64)
    # The first is the model's own test of whether the mask hides anything.
    assert trips(lambda: model(ids.to("npu"), attention_mask=ids.to("npu")).logits.cpu()) <= 2


def test_a_training_step_takes_one(trips):
    model, ids = bert().train(), torch.ones(2, 8, dtype=torch.int64)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        loss = model(ids.to("npu"), labels=ids[:, 0].to("npu")).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    assert trips(step) == 1


@pytest.mark.parametrize("do_sample", [False, True])
def test_each_generated_token_takes_at_most_two(trips, do_sample):
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **SMALL)
    model, prompt = transformers.GPT2LMHeadModel(config).eval().to("npu"), torch.tensor([[3, 4]])

    def generating(count):
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": do_sample}
        return trips(lambda: model.generate(prompt.to("npu"), pad_token_id=0, **options).cpu())

    assert generating(8) - generating(4) <= 2 * 4
