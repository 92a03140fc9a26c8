"""Models from transformers, and the passes over them that are timed.

Each pass starts from inputs on the CPU and ends with its results there, wherever the model is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from benchmarks.harness import normal
from benchmarks.peers.local import exported
from benchmarks.plain_models import FIRST_TOKEN, compiled_gpt2, compiled_resnet50

Run = Callable[[], Any]
# Returns a model as it is, or compiled.
Wrap = Callable[[Any], Any]

TOKENS = 32


@dataclass(frozen=True)
class Workload:
    problem: str
    # From a device, and `torch.compile` or None.
    prepare: Callable[[str, Wrap | None], Run]
    on_onnx_runtime: Callable[[], Run] | None = None
    # How many passes or tokens one run makes.
    passes: int = 1
    # The same passes under `opwire.compile`, with no PyTorch.
    plain: Callable[[], Run] | None = None
    # What no pass can avoid: the bytes of weights that it reads, and its products' arithmetic.
    weight_bytes: int = 0
    flops: int = 0


def compiled(model: Any, backend: Any = "opwire") -> Any:
    torch.compiler.reset()  # or the models of earlier rows would use up Dynamo's recompilations
    return torch.compile(model, backend=backend)


def load(kind: str, name: str, device: str = "cpu", **options: Any) -> Any:
    # Importing these takes seconds, and the second changes PyTorch for the whole process.
    import transformers  # noqa: PLC0415

    import opwire.torch  # noqa: F401, PLC0415

    torch.manual_seed(0)  # for a classifier's new head
    return getattr(transformers, kind).from_pretrained(name, **options).to(device)


def built(kind: str, device: str, **sizes: Any) -> Any:
    """With random weights."""
    import transformers  # noqa: PLC0415

    import opwire.torch  # noqa: F401, PLC0415

    torch.manual_seed(0)
    model = getattr(transformers, kind)
    return model(model.config_class(**sizes)).eval().to(device)


resnet = partial(load, "AutoModelForImageClassification", "microsoft/resnet-50")
minilm = partial(load, "AutoModel", "sentence-transformers/all-MiniLM-L6-v2")
_classifier = partial(load, "AutoModelForSequenceClassification", minilm.args[1])
_gpt2 = partial(load, "AutoModelForCausalLM", "openai-community/gpt2")


def image() -> torch.Tensor:
    return torch.from_numpy(normal(1, 3, 224, 224))


def sentences() -> torch.Tensor:
    return (torch.from_numpy(normal(8, 128)).abs() * 1000).long()


class FirstOutput(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[0]


def _inference(make: Any, make_input: Run, device: str, wrap: Wrap | None) -> Run:
    model, x = make(device), make_input()
    model = wrap(model) if wrap else model
    return torch.inference_mode()(lambda: model(x.to(device))[0].cpu())


def _onnx_inference(make: Any, make_input: Run) -> Run:
    x = make_input()
    session = exported(FirstOutput(make()), {"x": x})
    return lambda: session.run(None, {"x": x.numpy()})


def _decoding(device: str, wrap: Wrap | None) -> Run:
    """Greedy. As written it is `generate`; compiled, a loop over a cache of one fixed size."""
    from transformers import StaticCache  # noqa: PLC0415

    model = _gpt2(device)
    if wrap is None:
        options = {"max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
        return lambda: model.generate(torch.tensor([[FIRST_TOKEN]]).to(device), **options).cpu()
    cache = StaticCache(model.config, max_cache_len=TOKENS)
    step = wrap(lambda token: model(token, past_key_values=cache).logits.argmax(-1))

    @torch.no_grad()
    def run() -> torch.Tensor:
        cache.reset()
        tokens = [FIRST_TOKEN]
        for _ in range(TOKENS):
            tokens.append(step(torch.tensor([tokens[-1:]]).to(device)).item())
        return torch.tensor([tokens])

    return run


class _DecodingStep(torch.nn.Module):
    """With the cache as plain inputs and outputs, which is how ONNX has it."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, token: torch.Tensor, position: torch.Tensor, *past: torch.Tensor) -> Any:
        from transformers import DynamicCache  # noqa: PLC0415

        cache = DynamicCache()
        for layer, pair in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(*pair, layer)
            cache.layers[layer].keys, cache.layers[layer].values = pair  # not copies of them
        sees_all = torch.zeros(1, 1, 1, 1)
        output = self.model(token, cache, attention_mask=sees_all, position_ids=position)
        return output.logits.argmax(-1), *(x for at in cache.layers for x in (at.keys, at.values))


def _onnx_decoding() -> Run:
    model = _gpt2()
    config, one = model.config, torch.tensor([[1]])
    blank = torch.zeros(1, config.n_head, 1, config.n_embd // config.n_head)
    names = [f"past{number}" for number in range(2 * config.n_layer)]
    example = {"token": one, "position": one.clone(), **{name: blank.clone() for name in names}}
    session = exported(_DecodingStep(model), example, {name: {2: "seen"} for name in names})

    def run() -> Any:
        tokens, past = [FIRST_TOKEN], [blank[:, :, :0].numpy()] * len(names)
        for position in range(TOKENS):
            given = {"token": [tokens[-1:]], "position": [[position]]}
            token, *past = session.run(None, given | dict(zip(names, past, strict=True)))
            tokens.append(token.item())
        return torch.tensor([tokens])

    return run


def _training(device: str, wrap: Wrap | None) -> Run:
    """Dropout is off, so that the results can be compared."""
    model, ids = _classifier(device), sentences()
    optimizer, labels = torch.optim.AdamW(model.parameters(), lr=1e-5), ids[:, 0] % 2
    model = wrap(model) if wrap else model

    def run() -> torch.Tensor:
        loss = model(ids.to(device), labels=labels.to(device)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach().cpu()

    return run


def _inference_workload(problem: str, *parts: Any, **options: Any) -> Workload:
    return Workload(
        problem, partial(_inference, *parts), partial(_onnx_inference, *parts), **options
    )


WORKLOADS = [
    _inference_workload(
        "ResNet-50, 1×3×224×224",
        resnet,
        image,
        plain=lambda: partial(compiled_resnet50(resnet()), image().numpy()),
        weight_bytes=4 * 25_500_000,
        flops=2 * 4_090_000_000,
    ),
    _inference_workload("MiniLM-L6, 8×128", minilm, sentences),
    Workload(
        f"GPT-2, each of {TOKENS} tokens",
        _decoding,
        _onnx_decoding,
        TOKENS,
        plain=lambda: compiled_gpt2(_gpt2(), TOKENS),
        weight_bytes=4 * 123_500_000,
    ),
    Workload("MiniLM-L6 training step with AdamW, 8×128", _training),
]
