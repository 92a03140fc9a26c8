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
from benchmarks.harness import FLOOR, OPWIRE, Contenders, Row, Rows, SelfTimed, normal, turn_seconds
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
def _fastest_peer(bits: int, sizes: tuple[int, int, int], parts: tuple[float, float]) -> SelfTimed:
    """Of llama.cpp's formats of that width, with flash attention and without.

    `parts` says how much its time for the prompts counts, and how much that for decoding.
    """
    threads = opwire.current_context().status()["threads"]

    def seconds(format_name: str, flash_attention: str) -> float:
        return np.dot(
            parts, llama_cpp.seconds(_file(format_name), flash_attention, threads, *sizes)
        )

    best = min(product(llama_cpp.FORMATS[bits], ("on", "off")), key=lambda each: seconds(*each))
    return SelfTimed(tuple, partial(seconds, *best), whole_turn=True)


def _reading_weights(bits: int, times: int) -> SelfTimed:
    def seconds() -> float:
        matrices = sum(x.size for x in _weights().values() if x.ndim == 2)
        return times * turn_seconds(moving(matrices * bits // 8, 0))

    return SelfTimed(tuple, seconds, whole_turn=True)


def decoding_peer(bits: int, prompt: int, steps: int) -> tuple[SelfTimed, SelfTimed]:
    """llama.cpp and the floor, for each new token of one sequence. The prompt's time counts."""
    return _fastest_peer(bits, (1, prompt, steps), (1 / steps, 1 / steps)), _reading_weights(
        bits, 1
    )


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

    for _ in range(1 if steps else 3):  # weights are prepacked and launches recorded meanwhile
        run()
    peer = _fastest_peer(bits, WORK[work], (0, 1) if steps else (1, 0))
    return {OPWIRE: run, llama_cpp.LLAMA_CPP: peer, FLOOR: _reading_weights(bits, steps or 1)}


def rows() -> Rows:
    widths = [(16, False), (8, False), (8, True), (4, False), (4, True)]
    for (bits, rounded), work in product(widths, WORK) if llama_cpp.PROGRAM else ():
        problem = f"SmolLM2-135M, {bits} bits{', rounded' if rounded else ''}, {work}"
        yield Row("model language", problem, partial(contenders, bits, rounded, work))
