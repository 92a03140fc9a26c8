"""Train a small convolutional network on scikit-learn's digits, wholly on a server.

It uses the server at OPWIRE_URL, or else starts one. The digits go up once. After that each
step is a few instructions, and only each epoch's figures come back.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import opwire
from opwire import Tensor, float32, nn, optim

EPOCHS, BATCH = 8, 64
PEAK_RATE, MOMENTUM = 0.1, 0.9
SHAPES = {"first": (16, 1, 3, 3), "second": (32, 16, 3, 3), "classes": (10, 32 * 4 * 4)}

Weights = dict[str, Tensor]


class Epoch(NamedTuple):
    loss: float
    accuracy: float
    # What the server holds after each step.
    allocated_bytes: list[int]


def initial_weights(rng: opwire.random.Generator) -> Weights:
    weights = {}
    for name, shape in SHAPES.items():
        weights[name] = nn.init.kaiming_normal(shape, nonlinearity="linear", seed=rng)
        weights[f"{name}.bias"] = opwire.zeros(shape[0], float32)
    return weights


def logits(weights: Weights, x: Tensor) -> Tensor:
    for name in ("first", "second"):
        x = nn.conv2d(x, weights[name], padding=1)
        x = nn.relu(nn.group_norm(x, 4, bias=weights[f"{name}.bias"]))
    x = nn.max_pool2d(x, 2).reshape(len(x), -1)
    return nn.linear(x, weights["classes"], weights["classes.bias"])


@opwire.value_and_grad
def loss_and_gradients(weights: Weights, images: Tensor, labels: Tensor) -> Tensor:
    return nn.cross_entropy(logits(weights, images), labels, label_smoothing=0.05)


@opwire.compile
def train_step(optimizer: optim.SGD, weights: Weights, images: Tensor, labels: Tensor) -> Tensor:
    loss, gradients = loss_and_gradients(weights, images, labels)
    optimizer.step(gradients)
    return loss


def train(seed: int = 0) -> Iterator[Epoch]:
    digits = load_digits()
    pixels = (digits.images[:, None] / 16).astype("float32")
    split = train_test_split(pixels, digits.target, test_size=0.2, random_state=seed)
    images, test_images, labels, test_labels = map(opwire.asarray, split)

    rng = opwire.random.default_rng(seed)
    weights = initial_weights(rng)
    optimizer = optim.SGD(weights, momentum=MOMENTUM)
    steps = len(images) // BATCH
    for epoch in range(EPOCHS):
        order, total, allocated = rng.permutation(len(images)), opwire.zeros((), float32), []
        for step in range(steps):
            batch = order[step * BATCH : (step + 1) * BATCH]
            progress = (epoch * steps + step + 1) / (EPOCHS * steps)
            optimizer.lr = PEAK_RATE * min(4 * progress, 4 / 3 * (1 - progress))
            total += train_step(optimizer, weights, images[batch], labels[batch])
            allocated.append(opwire.memory_stats()["allocated_bytes"])
        accuracy = float((logits(weights, test_images).argmax(1) == test_labels).mean())
        yield Epoch(float(total) / steps, accuracy, allocated)


def main() -> None:
    with ExitStack() as stack:
        if os.environ.get("OPWIRE_URL"):
            stack.enter_context(opwire.connect())
        else:
            from opwire_service.process import local_server  # noqa: PLC0415

            server = stack.enter_context(local_server())
            stack.enter_context(opwire.connect(server.url, server.token))
        for number, (loss, accuracy, allocated) in enumerate(train(), 1):
            print(
                f"epoch {number}: loss {loss:.3f}, test accuracy {accuracy:.1%}, "
                f"server memory {min(allocated)} to {max(allocated)} bytes"
            )


if __name__ == "__main__":
    main()
