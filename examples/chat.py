"""Chat with SmolLM2, running on an opwire server.

    pip install '.[examples]'
    python examples/chat.py --bits 8
    python examples/chat.py --prompts FILE

It uses the server at OPWIRE_URL, or else starts one. The first run downloads 270 MB of weights.
"""

import json
import math
import sys
from pathlib import Path
from typing import TextIO

import click
import numpy as np
from huggingface_hub import hf_hub_download
from llama import BLOCK, Decoder, Llama, Request
from serving import server_context
from tokenizers import Tokenizer

import opwire

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The system message that the model was tuned with.
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
# The most tokens that are kept of a conversation, and that are scored together for a perplexity.
CONTEXT, WINDOW = 2048, 512


class Dialogue:
    """Turns messages into tokens, in the ChatML format."""

    def __init__(self) -> None:
        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        # So that a message which spells a marker stays text.
        self.tokenizer.encode_special_tokens = True
        self.start, self.end = map(self.tokenizer.token_to_id, ("<|im_start|>", "<|im_end|>"))

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text).ids

    def prompt(self, messages: list[str]) -> list[int]:
        """The user's messages and the answers alternate."""
        turns = [f"{('user', 'assistant')[n % 2]}\n{text}" for n, text in enumerate(messages)]
        tokens = []
        for turn in (f"system\n{SYSTEM}", *turns):
            tokens += [self.start, *self.encode(turn), self.end, *self.encode("\n")]
        return [*tokens, self.start, *self.encode("assistant\n")]

    def answer(self, request: Request) -> str:
        return self.tokenizer.decode(request.new)


def model_config() -> dict[str, object]:
    return json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())


def load_model(bits: int, *, round_activations: bool = False) -> Llama:
    weights = opwire.load(hf_hub_download(MODEL, "model.safetensors"))
    return Llama(model_config(), weights, bits, round_activations=round_activations)


def chat(model: Llama, dialogue: Dialogue, most_new: int, temperature: float) -> None:
    decoder = Decoder(model, 1, CONTEXT // BLOCK, CONTEXT // BLOCK, temperature)
    history: list[str] = []
    click.echo("> ", nl=False, err=True)
    for line in sys.stdin:
        messages = [*history, line.strip()]
        while messages and len(prompt := dialogue.prompt(messages)) + most_new > CONTEXT:
            del messages[:2]
        if not messages:
            click.echo(f"That and its answer would not fit in {CONTEXT} tokens.", err=True)
        elif line.strip():
            request, shown = Request(prompt, most_new), 0
            for _ in decoder.generate([request], dialogue.end):
                # The last token may be only a part of a character.
                text = dialogue.answer(request).rstrip("\N{REPLACEMENT CHARACTER}")
                click.echo(text[shown:], nl=request.is_done)
                shown = len(text)
            history = [*messages, text]
        click.echo("> ", nl=False, err=True)


def answer_all(
    model: Llama, dialogue: Dialogue, file: TextIO, most_new: int, temperature: float, batch: int
) -> None:
    prompts = [line.strip() for line in file if line.strip()]
    requests = [Request(dialogue.prompt([prompt]), most_new) for prompt in prompts]
    room = model_config()["max_position_embeddings"]
    for number, request in enumerate(requests, 1):
        if len(request.prompt) + most_new > room:
            raise click.ClickException(f"prompt {number} and its answer exceed {room} tokens")
    largest = sorted(request.blocks for request in requests)[-batch:]
    decoder = Decoder(model, len(largest), max(largest, default=0), sum(largest), temperature)
    shown = 0
    for _ in decoder.generate(requests, dialogue.end):
        while shown < len(requests) and requests[shown].is_done:
            line = {"prompt": prompts[shown], "answer": dialogue.answer(requests[shown])}
            click.echo(json.dumps(line, ensure_ascii=False))
            shown += 1


def perplexity(model: Llama, tokens: list[int]) -> float:
    if len(tokens) < 2:
        raise click.ClickException("the text is too short for a perplexity")
    cache, total = model.new_cache(WINDOW // BLOCK), 0.0
    tables, starts = opwire.arange(WINDOW // BLOCK)[None], opwire.asarray([0])
    for start in range(0, len(tokens) - 1, WINDOW):
        window = opwire.asarray(np.array(tokens[start : start + WINDOW + 1]))
        logits = model.logits(model(window[None, :-1], starts, tables, cache)[0])
        total += opwire.nn.cross_entropy(logits, window[1:], reduction="sum")
    return math.exp(float(total) / (len(tokens) - 1))


_TEXT = click.File(encoding="utf-8-sig")


@click.command()
@click.option("--bits", type=click.Choice([16, 8, 4]), default=16, help="Of each weight.")
@click.option("--round-activations", is_flag=True, help="To 8 bits: faster, and less accurate.")
@click.option("--prompts", type=_TEXT, help="Answer each line of this file, as lines of JSON.")
@click.option("--batch", type=click.IntRange(1), default=16, help="Prompts answered at once.")
@click.option(
    "--tokens", type=click.IntRange(1, CONTEXT // 2), default=256, help="The most in an answer."
)
@click.option(
    "--temperature", type=click.FloatRange(0), default=0.0, help="0 takes the likeliest token."
)
@click.option(
    "--perplexity", "scored", type=_TEXT, help="Print the model's perplexity on this text."
)
def main(
    *,
    bits: int,
    round_activations: bool,
    prompts: TextIO | None,
    batch: int,
    tokens: int,
    temperature: float,
    scored: TextIO | None,
) -> None:
    """Answer each line that you type, until the input ends."""
    if round_activations and bits == 16:
        raise click.UsageError("--round-activations needs --bits 8 or --bits 4")
    if prompts and scored:
        raise click.UsageError("give --prompts or --perplexity, not both")
    dialogue = Dialogue()
    try:
        with server_context():
            model = load_model(bits, round_activations=round_activations)
            if scored:
                click.echo(f"{perplexity(model, dialogue.encode(scored.read())):.2f}")
            elif prompts:
                answer_all(model, dialogue, prompts, tokens, temperature, batch)
            else:
                chat(model, dialogue, tokens, temperature)
    except UnicodeDecodeError as error:
        raise click.ClickException(f"the input is not UTF-8 text: {error}") from None
    except opwire.OpwireError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
