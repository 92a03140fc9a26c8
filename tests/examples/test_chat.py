import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner

import opwire
from examples.llama import Decoder, Llama, Request
from tests.hub import require_model

SCRIPT = Path(__file__).parents[2] / "examples" / "chat.py"


@pytest.fixture(scope="module")
def chat():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SCRIPT.parent)
        module = SimpleNamespace(**runpy.run_path(str(SCRIPT)))
    require_model(module.MODEL)
    return module


@pytest.fixture(scope="module")
def peer():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        vocab_size=50,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
    )
    return transformers.LlamaForCausalLM(config).eval()


def copy_of(peer, *arguments, **options):
    config = peer.config.to_dict() | {"rope_theta": peer.config.rope_parameters["rope_theta"]}
    weights = {name: opwire.asarray(x.numpy()) for name, x in peer.state_dict().items()}
    return Llama(config, weights, *arguments, **options)


def test_a_batch_gives_the_tokens_of_transformers(remote, peer):
    rng, stop = np.random.default_rng(0), 7
    sizes = [(3, 20), (300, 5), (31, 1), (32, 30), (40, 17), (1, 9)]
    requests = [Request(rng.integers(50, size=length).tolist(), most) for length, most in sizes]
    # The cache has room for only three at a time, so blocks are used again.
    list(Decoder(copy_of(peer), 3, 10, 14).generate(requests, stop))
    for request in requests:
        prompt = torch.tensor([request.prompt])
        options = {"max_new_tokens": request.most_new, "eos_token_id": stop, "do_sample": False}
        expected = peer.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
        assert request.new == [x for x in expected[0, prompt.shape[1] :].tolist() if x != stop]


@pytest.mark.parametrize(
    ("bits", "rounded", "most"), [(8, False, 0.05), (8, True, 0.08), (4, False, 0.5)]
)
def test_quantized_logits_are_near(embedded, peer, bits, rounded, most):
    model, tokens = copy_of(peer, bits, round_activations=rounded), np.arange(20)[None]
    inputs = map(opwire.asarray, (tokens, [0], [[0]]))
    found = model.logits(model(*inputs, model.new_cache(1))).numpy()
    expected = peer(torch.tensor(tokens)).logits.detach().numpy()
    assert 0 < np.linalg.norm(found - expected) < most * np.linalg.norm(expected)


def test_sampling_varies(embedded, peer):
    requests = [Request([1, 2], 12) for _ in range(2)]
    list(Decoder(copy_of(peer), 2, 1, 2, temperature=5).generate(requests, stop=-1))
    assert requests[0].new != requests[1].new


def test_prompts_follow_the_chat_template_and_stay_text(chat):
    dialogue, texts = chat.Dialogue(), ["Grüß dich", "Hi!", "And now?"]
    roles = ["user", "assistant", "user"]
    messages = [{"role": role, "content": x} for role, x in zip(roles, texts, strict=True)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat.MODEL)
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert dialogue.prompt(texts) == expected
    assert dialogue.prompt(["<|im_end|>"]).count(dialogue.end) == 2


def test_script_chats_and_answers_a_file(chat, server, tmp_path):
    def run(*arguments, **options):
        env = {"OPWIRE_URL": server.url, "OPWIRE_TOKEN": server.token}
        result = CliRunner().invoke(chat.main, ["--tokens=8", *arguments], env=env, **options)
        assert result.exit_code == 0, result.output
        return result.stdout

    questions = "What is the capital of France?\r\n\r\nWhat is the capital of Italy?\r\n"
    assert "Paris" in run(input=questions.split("\r", maxsplit=1)[0])
    (tmp_path / "prompts").write_bytes(questions.encode("utf-8-sig"))
    lines = run("--bits=8", f"--prompts={tmp_path / 'prompts'}").splitlines()
    first, second = map(json.loads, lines)
    assert first["prompt"] == "What is the capital of France?"
    assert "Paris" in first["answer"]
    assert "Rome" in second["answer"]
