"""llama.cpp, by its own `llama-batched-bench`. Writing its model files needs the package `gguf`."""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

LLAMA_CPP = "llama.cpp"
# Looked for in the folder LLAMA_CPP_BIN, or else on the PATH.
PROGRAM = shutil.which("llama-batched-bench", path=os.environ.get("LLAMA_CPP_BIN"))
# By the weights' bits. Its other formats of 4 bits are slower, or need rows of 256.
FORMATS = {16: ("BF16", "F16"), 8: ("Q8_0",), 4: ("Q4_0",)}


def write_model(
    path: Path, config: Mapping[str, Any], weights: Mapping[str, np.ndarray], format_name: str
) -> None:
    """A Llama with no vocabulary, for timing. All its matrices have the format."""
    import gguf  # noqa: PLC0415

    writer, kind = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType[format_name]
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    converted: dict[int, np.ndarray] = {}
    for name, weight in weights.items():
        stored = kind if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        if id(weight) not in converted:
            converted[id(weight)] = gguf.quantize(weight, stored)
        own_name = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(own_name, converted[id(weight)], raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def seconds(
    model: Path, flash_attention: str, threads: int, batch: int, prompt: int, steps: int
) -> tuple[float, float]:
    """For reading each sequence's prompt, and for `steps` of decoding after it."""
    options = {"-m": model, "-t": threads, "-tb": threads, "-fa": flash_attention}
    # A prompt is timed the second time that it is read, when all memory has been touched.
    options |= {
        "-npp": prompt if steps else f"{prompt},{prompt}",
        "-ntg": steps or 1,
        "-npl": batch,
    }
    options |= {"-c": batch * 512, "--output-format": "jsonl"}
    command = [PROGRAM, *(str(x) for option in options.items() for x in option)]
    for _ in range(5):  # it sometimes exits without printing every line
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        runs = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        if len(runs) == (1 if steps else 2):
            return runs[-1]["t_pp"], runs[-1]["t_tg"]
    raise RuntimeError(f"{PROGRAM} printed no timing")
