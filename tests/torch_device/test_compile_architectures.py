"""transformers' architectures train under `torch.compile` as they do uncompiled, with dropout on.

A few run by default. `pytest --all-architectures` takes every language model and image classifier,
and skips those that do not train uncompiled when they are made this small.
"""

import contextlib
import copy
import logging

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto as auto

import opwire.torch  # noqa: F401

pytestmark = [pytest.mark.usefixtures("remote"), pytest.mark.filterwarnings("ignore")]

USUAL = ("bert", "bloom")
CLASSES = {
    **auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    **auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    **auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
MOST_PARAMETERS = 6_000_000
SIZES = {
    1: "n_group topk_group n_groups mamba_n_groups",
    2: """
        num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers
        num_decoder_layers num_encoder_layers num_attention_heads num_heads n_head n_heads
        num_key_value_heads encoder_attention_heads decoder_attention_heads num_experts_per_tok
        num_experts_per_token
    """,
    4: "num_experts num_local_experts n_routed_experts",
    8: "rotary_dim",
    16: "head_dim d_kv d_head kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim",
    32: """
        hidden_size d_model n_embd dim emb_dim embed_dim embedding_size intermediate_size d_ff
        ffn_dim n_inner d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size
        shared_expert_intermediate_size ffn_hidden_size word_embed_proj_dim image_size
    """,
    64: "vocab_size",
}
STAGES = {"depths": 1, "hidden_sizes": 16, "num_heads": 2, "num_attention_heads": 2}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}


def shrunk(config):
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            shrunk(value)
        elif type(value) is int and name in SMALL:
            setattr(config, name, min(value, SMALL[name]))
        elif type(value) is int and name.endswith("token_id"):
            setattr(config, name, min(value, 2))
        elif type(value) in (int, float) and ("dropout" in name or name.endswith("pdrop")):
            setattr(config, name, 0.1)
        elif isinstance(value, list) and name.endswith("layer_types"):
            setattr(config, name, [value[0], value[-1]])
        elif isinstance(value, list | tuple) and name in STAGES:
            setattr(config, name, [STAGES[name]] * len(value))
    with contextlib.suppress(AttributeError):
        config.use_cache = False
    if getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0
    return config


def small_model(name):
    kind = CLASSES[name]
    kind = getattr(transformers, kind if isinstance(kind, str) else kind[0])
    config = shrunk(kind.config_class())
    with torch.device("meta"):
        count = sum(x.numel() for x in kind(copy.deepcopy(config)).parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    return kind(config).train()


def batch(model):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.tensor([0, 1])}
    ids = torch.randint(3, 30, (2, 8))
    return {"input_ids": ids, "labels": ids.clone()}


def observed(original, checkpointing, compile_):
    """The losses, gradients and buffers of two steps, of which the second is a replay."""
    model, seen = copy.deepcopy(original).to("npu"), {}
    if checkpointing:
        model.gradient_checkpointing_enable()
    run = compile_(model)
    torch.manual_seed(1)
    for step in range(2):
        model.zero_grad()
        loss = run(**{key: x.to("npu") for key, x in batch(model).items()}).loss
        loss.backward()
        found = {"loss": loss, **dict(model.named_buffers())}
        found |= {key: x.grad for key, x in model.named_parameters() if x.grad is not None}
        seen |= {f"{key}, step {step}": x.detach().cpu() for key, x in found.items()}
    return seen


def pytest_generate_tests(metafunc):
    everything = metafunc.config.getoption("all_architectures")
    metafunc.parametrize("name", sorted(CLASSES) if everything else USUAL)


@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "checkpointed"])
def test_training_is_as_it_is_uncompiled(name, checkpointing, caplog):
    try:
        model = small_model(name)
        expected = observed(model, checkpointing, lambda model: model)
    except Exception as error:
        if name in USUAL:
            raise
        pytest.skip(f"uncompiled: {type(error).__name__}: {str(error)[:100]}")
    torch.compiler.reset()
    with caplog.at_level(logging.INFO, "opwire.torch"):
        actual = observed(model, checkpointing, torch.compile)
    assert actual.keys() == expected.keys()
    for key, x in expected.items():
        # Sums are taken in another order, so the error goes with a tensor's largest element.
        scale = x.double().nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0
        torch.testing.assert_close(
            {key: actual[key]}, {key: x}, rtol=0, atol=1e-3 * scale + 1e-6, equal_nan=True
        )
    reasons = {x.message for x in caplog.records if x.name == "opwire.torch"}
    print(*reasons, sep="\n")
    assert checkpointing or name not in USUAL or not reasons
