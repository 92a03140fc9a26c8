"""A model of SmolLM2-135M's shape, as examples/chat.py runs it, beside llama.cpp.

llama.cpp rounds activations to 8 bits whenever its weights have 8 or 4. opwire does so only in the
rows that say "rounded". The weights are random, so the two sides' results are not compared.
"""

import tempfile
from functools import cache, lru_cache, partial
from itertools import product
from pathlib import Path

import numpy as np

import opwire
from benchmarks.floor import moving
from benchmarks.harness import FLOOR, OPWIRE, Contenders, Row, Rows, SelfTimed, normal
from benchmarks.peers import llama_cpp
from examples.llama import BLOCK, BURST, Decoder, Llama

CONFIG = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "max_position_embeddings": 8192,
    "num_attention_heads": 9,
    "num_hidden_layers": 30,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000,
    "tie_word_embeddings": True,
    "vocab_size": 49152,
}
# The sequences, the tokens of each one's prompt, and the steps of decoding that are timed.
WORK = {
    "a prompt of 256 tokens": (1, 256, 0),
    "32 tokens of 1 sequence": (1, 128, 32),
    "16 tokens of 16 sequences": (16, 32, 16),
}
_folder = cache(tempfile.TemporaryDirectory)


@cache
def _weights() -> dict[str, np.ndarray]:
    """Layers share their arrays here, but each side gives every layer its own memory."""
    width, inner = CONFIG["hidden_size"], CONFIG["intermediate_size"]
    shared = width // CONFIG["num_attention_heads"] * CONFIG["num_key_value_heads"]
    shapes = {
        **dict.fromkeys(["self_attn.q_proj", "self_attn.o_proj"], (width, width)),
        **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (shared, width)),
        **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (inner, width)),
        "mlp.down_proj": (width, inner),
    }
    ones = np.ones(width, np.float32)
    layer = {name: normal(*shape, seed=n) / 50 for n, (name, shape) in enumerate(shapes.items())}
    layer |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], ones)
    return {
        "model.embed_tokens.weight": normal(CONFIG["vocab_size"], width) / 50,
        "model.norm.weight": ones,
        **{
            f"model.layers.{number}.{name}.weight": weight
            for number in range(CONFIG["num_hidden_layers"])
            for name, weight in layer.items()
        },
    }


@lru_cache(maxsize=1)
def _model(bits: int, rounded: bool) -> Llama:
    weights = {name: opwire.asarray(x.astype(opwire.bfloat16)) for name, x in _weights().items()}
    return Llama(CONFIG, weights, bits, round_activations=rounded)


@cache
def _file(format_name: str) -> Path:
    path = Path(_folder().name, f"{format_name}.gguf")
    llama_cpp.write_model(path, CONFIG, _weights(), format_name)
    return path


@cache
def _fastest_peer(bits: int, work: str) -> SelfTimed:
    """Of llama.cpp's formats of that width, with flash attention and without."""
    threads = opwire.current_context().status()["threads"]
    timers = [
        partial(llama_cpp.seconds, _file(name), flash_attention, threads, *WORK[work])
        for name, flash_attention in product(llama_cpp.FORMATS[bits], ("on", "off"))
    ]
    return SelfTimed(tuple, min(timers, key=lambda timer: timer()), whole_turn=True)


def contenders(bits: int, rounded: bool, work: str) -> Contenders:
    batch, length, steps = WORK[work]
    blocks = -(-(length + steps) // BLOCK)
    decoder = Decoder(_model(bits, rounded), batch, blocks, batch * blocks)
    tables = 1 + np.arange(batch * blocks).reshape(batch, blocks)
    prompts = np.random.default_rng(0).integers(CONFIG["vocab_size"], size=(batch, length)).tolist()
    first = opwire.concat(list(map(decoder.read, prompts, tables)))

    def run() -> tuple[()]:
        if not steps:
            decoder.read(prompts[0], tables[0]).tolist()
        tokens, starts, rows = first, opwire.full(batch, length), opwire.asarray(tables)
        for step in range(1, steps + 1):
            tokens, starts = decoder.step(tokens, starts, rows)
            if step % BURST == 0:
                tokens.tolist()
        return ()

    for _ in range(3 if not steps else 0):  # weights are prepacked and launches recorded meanwhile
        run()
    matrices = sum(x.size for x in _weights().values() if x.ndim == 2)
    read_weights = cache(partial(moving, matrices * bits // 8, 0))

    def floor() -> None:
        for _ in range(steps or 1):
            read_weights()()

    return {OPWIRE: run, llama_cpp.LLAMA_CPP: _fastest_peer(bits, work), FLOOR: floor}


def rows() -> Rows:
    widths = [(16, False), (8, False), (8, True), (4, False), (4, True)]
    for (bits, rounded), work in product(widths, WORK) if llama_cpp.PROGRAM else ():
        problem = f"SmolLM2-135M, {bits} bits{', rounded' if rounded else ''}, {work}"
        yield Row("model language", problem, partial(contenders, bits, rounded, work))
