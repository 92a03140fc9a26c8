"""Programs whose time goes into many small operators, as their users write them."""

import time
from functools import partial

import torch

from benchmarks.harness import FLOOR, OPWIRE, Contenders, Row, Rows, SelfTimed
from benchmarks.peers import llama_cpp
from benchmarks.peers.local import PYTORCH
from benchmarks.rows import language
from benchmarks.torch_models import Run, Wrap, built, compiled, load

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, TOKENS = 16, 64


def _per_token(run: Run, clock=time.perf_counter) -> SelfTimed:
    """Near ties make 16-bit models' tokens differ, so the results are not compared."""

    def seconds() -> float:
        start = clock()
        run()
        return (clock() - start) / TOKENS

    return SelfTimed(lambda: (run(), ())[1], seconds)


def generating(model, **options) -> Run:
    ids = torch.arange(100, 100 + PROMPT)[None]
    options |= {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "pad_token_id": 0}
    return lambda: model.generate(ids.to(model.device), do_sample=False, **options).cpu()[0]


def _in_bfloat16(name: str, device: str):
    return load("AutoModelForCausalLM", name, device, dtype=torch.bfloat16)


def _generate(make) -> Contenders:
    return {
        OPWIRE: _per_token(generating(make("npu"))),
        PYTORCH: _per_token(generating(make("cpu"))),
    }


def _client_time() -> Contenders:
    """The peer has the same layers, too narrow for their arithmetic to count."""
    narrow = language.CONFIG | {"hidden_size": 18, "intermediate_size": 8, "vocab_size": 200}
    tiny = built("LlamaForCausalLM", "cpu", **narrow)
    return {
        OPWIRE: _per_token(generating(_in_bfloat16(SMOL, "npu")), time.process_time),
        "PyTorch, tiny widths": _per_token(generating(tiny), time.thread_time),
    }


def _static_cache() -> Run:
    torch.compiler.reset()
    return generating(_in_bfloat16(SMOL, "npu"), cache_implementation="static")


def _captured(step: Run) -> Run:
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        step()
    return graph.replay


def _loop(wrap: Wrap) -> Run:
    """Each token is read before the next is begun, as a chat that shows them does."""
    from transformers import StaticCache  # noqa: PLC0415

    model = _in_bfloat16(SMOL, "npu")
    cache = StaticCache(model.config, max_cache_len=PROMPT + TOKENS)
    prompt = torch.arange(100, 100 + PROMPT, device="npu")[None]
    token = torch.zeros(1, 1, dtype=torch.int64, device="npu")

    @torch.no_grad()
    def advance(ids: torch.Tensor = token) -> None:
        token.copy_(model(ids, cache=cache, logits_to_keep=1).logits.argmax(-1))

    advance(prompt)
    step = wrap(advance)

    def run() -> torch.Tensor:
        cache.reset()
        advance(prompt)
        tokens = [token.item()]
        while len(tokens) < TOKENS:
            step()
            tokens.append(token.item())
        return torch.tensor(tokens)

    return run


def _share_of_a_call() -> Contenders:
    """The client's CPU time for a compiled step: inside opwire's back end, and round it."""
    spent = {"inside": 0.0, "whole": 0.0}

    def timed(part: str, function):
        def call(*args):
            start = time.thread_time()
            result = function(*args)
            spent[part] += time.thread_time() - start
            return result

        return call

    def compile_step(advance) -> Run:
        from opwire.torch.compiling import backend  # noqa: PLC0415

        def timed_backend(*graph):
            return timed("inside", backend.backend(*graph))

        return timed("whole", compiled(advance, timed_backend))

    run = _loop(compile_step)
    return {
        OPWIRE: _per_token(run, lambda: spent["inside"]),
        "Dynamo's own": _per_token(run, lambda: spent["whole"] - spent["inside"]),
    }


def _beside_llama_cpp(prepare) -> Contenders:
    peer, floor = language.decoding_peer(16, PROMPT, TOKENS)
    return {OPWIRE: _per_token(prepare()), llama_cpp.LLAMA_CPP: peer, FLOOR: floor}


def _mobilenet(device: str) -> Run:
    model = built("MobileNetV2Model", device, initializer_range=0.2)
    image = torch.randn(1, 3, 224, 224)
    return torch.inference_mode()(lambda: model(image.to(device)).pooler_output.cpu())


def _recurrent(device: str) -> Run:
    torch.manual_seed(0)
    cell, inputs = torch.nn.LSTMCell(512, 512).to(device), torch.randn(100, 32, 512).to(device)

    @torch.no_grad()
    def run() -> torch.Tensor:
        state = None
        for x in inputs:
            state = cell(x, state)
        return state[0].cpu()

    return run


def _small_training(device: str) -> Run:
    torch.manual_seed(0)
    nn = torch.nn
    layers = [nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU()]
    layers += [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(800, 128), nn.ReLU(), nn.Linear(128, 10)]
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    images, labels = torch.randn(64, 1, 28, 28), torch.randint(10, (64,))

    def run() -> torch.Tensor:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        return loss.detach().cpu()

    return run


def _on_both(prepare) -> Contenders:
    import opwire.torch  # noqa: F401, PLC0415

    return {OPWIRE: prepare("npu"), PYTORCH: prepare("cpu")}


_EXPERTS = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 6}
GENERATORS = {
    "SmolLM2-135M, bfloat16": partial(_in_bfloat16, SMOL),
    "GPT-2, bfloat16": partial(_in_bfloat16, "openai-community/gpt2"),
    "T5-small": partial(load, "AutoModelForSeq2SeqLM", "google-t5/t5-small"),
    "Mixtral of 6 layers, 512 wide": partial(
        built, "MixtralForCausalLM", num_attention_heads=8, **_EXPERTS
    ),
}
DECODERS = {
    "generate with a static cache": _static_cache,
    "a compiled loop": partial(_loop, compiled),
    "a captured loop": partial(_loop, _captured),
}
OTHERS = {
    "MobileNetV2, 1×3×224×224": _mobilenet,
    "100 steps of an LSTM cell, 32×512": _recurrent,
    "a small CNN's training step, 64×1×28×28": _small_training,
}


def rows() -> Rows:
    each = f"each of {TOKENS} tokens"
    for name, make in GENERATORS.items():
        yield Row("model generate", f"{name}, {each}", partial(_generate, make))
    yield Row("model client's CPU time", f"SmolLM2-135M, {each}", _client_time)
    yield Row("model client's CPU time", f"SmolLM2-135M, a compiled call, {each}", _share_of_a_call)
    for name, prepare in DECODERS.items() if llama_cpp.PROGRAM else ():
        problem = f"SmolLM2-135M, {name}, {each}"
        yield Row("model decoding", problem, partial(_beside_llama_cpp, prepare))
    for name, prepare in OTHERS.items():
        yield Row("model as written", name, partial(_on_both, prepare), tolerance=1e-3)
