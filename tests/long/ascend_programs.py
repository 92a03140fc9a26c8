"""Runs diffusers and transformers on their torch_npu paths, and compares them with the CPU.

    opwire run tests/long/ascend_programs.py

It needs diffusers, which the project does not depend on. The models are small, with random weights.
"""

import copy
from unittest import mock

import torch
import torch_npu
from diffusers import UNet2DConditionModel
from diffusers.models.attention_processor import AttnProcessorNPU
from transformers import AutoModelForCausalLM, LlamaConfig


def calls_to(owner, name):
    return mock.patch.object(owner, name, wraps=getattr(owner, name))


@torch.no_grad()
def stable_diffusion_unet():
    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    host = UNet2DConditionModel(
        block_out_channels=(32, 64), layers_per_block=1, cross_attention_dim=32, **blocks
    ).eval()
    device, (latents, text) = (
        copy.deepcopy(host).half().npu(),
        (torch.randn(1, 4, 8, 8), torch.randn(1, 5, 32)),
    )
    device.set_attn_processor(AttnProcessorNPU())
    with mock.patch("diffusers.models.activations.is_torch_npu_available", lambda: False):
        expected = host(latents, 10, text).sample
    with (
        calls_to(torch_npu, "npu_geglu") as geglu,
        calls_to(torch_npu, "npu_fusion_attention") as attention,
    ):
        got = device(latents.half().npu(), 10, text.half().npu()).sample
    assert geglu.called and attention.called
    return got.float().cpu(), expected


def flash_attention_2():
    """With a padded batch, which transformers packs end to end; and the gradients."""
    config = LlamaConfig(
        vocab_size=99,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    host = AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation="eager")
    device = AutoModelForCausalLM.from_config(
        config, attn_implementation="flash_attention_2", dtype=torch.float16
    ).npu()
    device.load_state_dict(host.state_dict())
    ids, mask = torch.randint(99, (2, 9)), torch.arange(9) < torch.tensor([[9], [5]])
    found = []
    for model in (device, host):
        tokens, kept = ids.to(model.device), mask.to(model.device)
        logits = model(tokens, attention_mask=kept).logits[kept].float()
        logits.square().sum().backward()
        gradient = model.model.layers[0].self_attn.k_proj.weight.grad
        found.append(
            torch.cat(
                [x.flatten().float().cpu() for x in (logits, gradient, model(tokens).logits)]
            ).detach()
        )
    return found


torch.manual_seed(0)
for check in (stable_diffusion_unet, flash_attention_2):
    got, expected = check()
    error = ((got - expected).abs().max() / expected.abs().max()).item()
    print(f"{check.__name__}: float16 differs from the CPU's float32 by {error:.1e} of the largest")
    assert error < 1e-2
