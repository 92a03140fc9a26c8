"""Trains with `Trainer`, resumes from a checkpoint, and prints the losses. Give it gpu or cpu."""

import json
import sys

import torch
import transformers as hf

on_gpu = sys.argv[1] == "gpu"
DEVICE = "cuda" if on_gpu else "cpu"
if on_gpu:
    assert torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 8
    torch.backends.cuda.matmul.allow_tf32 = False

hf.set_seed(0)
rows = [{"input_ids": x, "labels": x} for x in torch.randint(32, (24, 8))]
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
config = hf.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)


def losses(resume=None):
    model = hf.LlamaForCausalLM(config).to(DEVICE)
    arguments = hf.TrainingArguments(
        "output",
        use_cpu=not on_gpu,
        torch_compile=on_gpu,
        optim="adamw_torch_fused",
        learning_rate=0.01,
        max_steps=6,
        save_steps=3,
        logging_steps=1,
        skip_memory_metrics=False,
    )
    (trainer := hf.Trainer(model, arguments, train_dataset=rows)).train(resume)
    assert model.lm_head.weight.is_cuda == on_gpu
    assert not on_gpu or torch._dynamo.utils.counters["stats"]["unique_graphs"]
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


seen = losses() + losses("output/checkpoint-3")[3:]
loaded = hf.LlamaForCausalLM.from_pretrained("output/checkpoint-6", device_map=DEVICE)
ids = rows[0]["input_ids"][None].to(DEVICE)
print(json.dumps([*seen, loaded(ids, labels=ids).loss.item()]))
