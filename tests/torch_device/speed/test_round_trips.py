"""How often a model waits for the server. Over a long link, that is what it loses."""

import io

import pytest
import torch
import transformers

import opwire.torch
from opwire.runtime.batcher import Batcher
from opwire.transforms.compiling import Program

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


@pytest.mark.parametrize("shape", [(128, 32), (2000,), (7, 8, 40), (3, 500), (5, 5)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.complex64])
def test_printing_takes_one(trips, shape, dtype):
    x = (100 * torch.randn(shape)).to(dtype)
    on_device = x.to("npu")
    assert trips(lambda: str(on_device)) == 1
    assert str(on_device).partition("device=")[0].rstrip(", \n") in str(x)


@pytest.mark.parametrize("zipped", [True, False])
def test_saving_takes_two(trips, zipped):
    state = bert().state_dict() | {"empty": torch.ones(0, device="npu"), "host": torch.ones(3)}

    def saved():
        torch.save(state, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
        return io.BytesIO(file.getvalue())

    assert trips(saved) == 2
    torch.testing.assert_close(torch.load(saved(), weights_only=zipped), state, rtol=0, atol=0)


def test_saving_needs_no_spare_memory():
    with opwire.connect("embedded", memory_limit="24MiB"):
        state = [torch.full((2**20,), float(n), device="npu") for n in range(4)]
        torch.save(state, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
        assert [x.unique().item() for x in loaded] == [0, 1, 2, 3]


def test_a_histogram_with_given_bounds_takes_none(trips):
    x = torch.arange(8.0, device="npu")
    assert trips(lambda: x.histc(4, 0, 3)) == 0


def test_sync_debug_mode_names_each_read(remote):
    x = torch.ones(3, device="npu")
    try:
        torch.npu.set_sync_debug_mode("warn")
        with pytest.warns(UserWarning, match=r"synchronizing NPU operation.*x\.nonzero"):
            x.nonzero()
        torch.npu.set_sync_debug_mode(2)
        torch.npu.synchronize()
        with pytest.raises(RuntimeError, match="synchronizing"):
            (x + 1).cpu()
        assert torch.npu.get_sync_debug_mode() == 2
    finally:
        torch.npu.set_sync_debug_mode("default")
    assert x.sum().item() == 3


def test_a_profile_lists_the_waits_and_the_bytes(remote):
    with opwire.profile() as profile:
        x = torch.randn(2**19).to("npu")
        for _ in range(2):
            x.sum().item()
    assert [x.place.rpartition(": ")[2] for x in profile.waits[-2:]] == ["x.sum().item()"] * 2
    assert 2**21 < profile.bytes_sent < 2**21 + 2**12
    assert profile.bytes_received == 8
    assert min(profile.client_seconds, profile.server_seconds) > 0
    assert "x.sum().item()" in repr(profile)


@pytest.mark.filterwarnings("ignore:`torch.jit.script_method`")  # from importing Inductor
def test_a_static_cache_compiles_once_for_all_lengths(remote, caplog, monkeypatch):
    torch.compiler.reset()
    config = transformers.LlamaConfig(intermediate_size=32, **SMALL | {"num_hidden_layers": 1})
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.tensor([[5, 6, 7]])

    def generated(length, **options):
        options |= {"max_new_tokens": length, "min_new_tokens": length, "pad_token_id": 0}
        return model.generate(ids.to(model.device), **options).tolist()

    expected = generated(9, cache_implementation="static")
    assert not hasattr(model, "_compiled_call")
    del model._previous_max_cache_length
    model.to("npu")
    assert generated(9) == expected
    assert generated(4, cache_implementation="static") == [expected[0][:7]]
    replays, send = [], Program.send
    monkeypatch.setattr(Program, "send", lambda *args: replays.append(args[0]) or send(*args))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert generated(9, cache_implementation="static") == expected
    assert len(replays) == 8
    assert generated(9, cache_implementation="static") == expected
    assert len(set(replays)) == 1
    assert "compile_config" not in caplog.text
