"""Whole programs that never mention opwire, under `opwire run` and on a server."""

import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def run(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPWIRE_TOKEN", server.token)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def run(program):
        (tmp_path / "program.py").write_text(textwrap.dedent(program))
        command = [sys.executable, "-m", "opwire", "run", "--url", server.url, "program.py"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr

    return run


def test_importing_torch_loads_the_device(run):
    run("""
        import torch
        x = torch.tensor([[3.0, 1.0, 2.0]]).npu()
        assert x.npu_transpose(1, 0).is_npu

        import torch_npu
        from torch.npu.amp import autocast
        from torch_npu.npu.amp import GradScaler
        from torch_npu.optim import NpuFusedAdamW
        assert torch_npu.npu is torch.npu and GradScaler is torch.npu.amp.GradScaler
        torch_npu.npu.set_compile_mode(jit_compile=False)
        torch.npu.config.allow_internal_format = False
        assert torch_npu.npu_sort_v2(x).tolist() == [[1, 2, 3]]
        assert torch_npu.empty_with_format([2, 2]).is_npu

        boxes = torch.rand(4, 5, device="npu").add_(1).requires_grad_()
        torch_npu.contrib.function.npu_ciou(boxes, boxes.detach() + 0.1).sum().backward()
        assert boxes.grad.is_npu and boxes.grad.any()

        import libkdnn_ext, mindspore.ops, numpy
        assert libkdnn_ext.softmax(numpy.zeros(2, "float32")).tolist() == [0.5, 0.5]
        assert mindspore.ops.abs(mindspore.Tensor([-1.0])).asnumpy() == 1
    """)


def test_a_cuda_program_moves_to_the_device(run):
    run("""
        import torch_npu
        from torch_npu.contrib import transfer_to_npu
        import torch

        assert torch.cuda.is_available() and torch.cuda.device_count() == 1
        torch.cuda.set_device("cuda:0")
        torch.manual_seed(0)
        device = torch.device("cuda")
        model = torch.nn.Linear(2, 1).to(device)
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.cuda.amp.GradScaler(8.0)
        before = model.weight.clone()
        with torch.cuda.stream(torch.cuda.Stream(device)), torch.autocast("cuda"):
            y = model(torch.randn(4, 2, device="cuda", generator=torch.Generator("cuda")))
        scaler.scale(y.float().sum()).backward()
        scaler.step(optimizer)
        torch.cuda.synchronize(device)
        assert y.dtype is torch.float16 and not model.weight.equal(before)

        torch.save(torch.ones(1), "x.pt")
        made = [y, torch.ones(1).cuda(), torch.ones(1).to("cuda:0"), torch.cuda.FloatTensor([1])]
        made += [torch.load("x.pt", map_location="cuda"), torch.nn.Linear(1, 1).cuda().bias]
        with torch.device("cuda"):
            made.append(torch.zeros(1))
        with torch.device("meta"):
            assert torch.zeros(1).is_meta

        def blank(x):
            return torch.zeros_like(x)

        if hasattr(torch.jit, "script"):  # which 2.16 dropped
            made.append(torch.jit.script(blank)(y))
        assert all(x.device.type == "npu" and x.is_cuda for x in made)
    """)


def test_transformers_trainer_trains_saves_and_resumes(run):
    run("""
        import torch
        import transformers as hf

        hf.set_seed(0)
        rows = [{"input_ids": x, "labels": x} for x in torch.randint(20, (16, 6))]
        config = hf.GPT2Config(vocab_size=20, n_positions=6, n_embd=16, n_layer=1, n_head=2)

        def trained(resume=None, **options):
            model = hf.GPT2LMHeadModel(config)
            before = model.lm_head.weight.clone()
            trainer = hf.Trainer(model, hf.TrainingArguments(**options), train_dataset=rows)
            trainer.train(resume)
            assert trainer.state.global_step == 6 and all(x.is_npu for x in model.parameters())
            assert all(state["exp_avg"].is_npu for state in trainer.optimizer.state.values())
            assert not model.lm_head.weight.cpu().equal(before)
            return trainer

        (trainer := trained()).save_model("saved")
        loaded = hf.GPT2LMHeadModel.from_pretrained("saved", device_map="auto")
        assert loaded.lm_head.weight.is_npu
        assert loaded.lm_head.weight.equal(trainer.model.lm_head.weight)

        # Dropout is on, so the same weights show that the random state came back too.
        whole = trained(output_dir="steps", save_steps=3).model.state_dict()
        resumed = trained("steps/checkpoint-3", output_dir="steps").model.state_dict()
        assert all(whole[name].equal(resumed[name]) for name in whole)
    """)
