"""`opwire demo`: a short piece of real work through a server of its own."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import opwire
from opwire import nn
from opwire.wire.pieces import Array
from opwire.wire.units import format_bytes
from opwire_service.process import local_server

_SHAPES = ("disc", "ring", "square", "cross")
_CANVAS, _STENCIL = 48, 13
_PICTURES = 256
_FIT_STEPS = 200
_TOLERANCE = 1e-4


def run_demo() -> None:
    """Find shapes in noisy pictures and fit a linear model, checking both against NumPy."""
    rng = np.random.default_rng(0)
    with local_server() as server, opwire.connect(server.url, server.token) as context:
        status = context.status()
        click.echo(
            f"A server is running at {server.url}: device {status['device']} "
            f"({status['instruction_set']}), {status['threads']} threads."
        )
        _find_shapes(rng)
        _fit_line(rng)
        peak = format_bytes(context.memory_stats()["tenant_peak_bytes"])
    click.echo(f"\nThe server used {peak} for tensors at most, and has stopped.")
    click.echo("`opwire serve` starts one that stays.")


def _find_shapes(rng: np.random.Generator) -> None:
    click.echo(f"\nFinding shapes ({', '.join(_SHAPES)}) in {_PICTURES} noisy pictures")
    stencils = _stencils()
    truth = rng.integers(len(_SHAPES), size=_PICTURES)
    pictures = rng.normal(0, 0.4, (_PICTURES, 1, _CANVAS, _CANVAS)).astype(np.float32)
    corners = rng.integers(_CANVAS - _STENCIL, size=(_PICTURES, 2))
    for picture, shape, (top, left) in zip(pictures, truth, corners, strict=True):
        picture[0, top : top + _STENCIL, left : left + _STENCIL] += stencils[shape]
    filters = stencils / np.linalg.norm(stencils, axis=(1, 2), keepdims=True)

    with _timed(f"upload {format_bytes(pictures.nbytes)}"):
        x = opwire.asarray(pictures)
    with _timed("convolve, take the best match, softmax, read"):
        scores = nn.conv2d(x, opwire.asarray(filters[:, None])).max(axis=(2, 3))
        chances = nn.softmax(scores).numpy()
    click.echo(f"  named {(chances.argmax(1) == truth).sum()} of {_PICTURES} correctly")

    windows = sliding_window_view(pictures[:, 0], (_STENCIL, _STENCIL), axis=(1, 2))
    weights = np.exp([np.tensordot(x, filters, ((2, 3), (1, 2))).max((0, 1)) for x in windows])
    _require_agreement(chances, weights / weights.sum(1, keepdims=True))


def _stencils() -> Array:
    reach = _STENCIL // 2
    rows, columns = np.abs(np.mgrid[-reach : reach + 1, -reach : reach + 1])
    radius = np.hypot(rows, columns)
    disc, ring = radius < 4, abs(radius - 5) < 1
    square, cross = np.maximum(rows, columns) == reach, np.minimum(rows, columns) <= 1
    return np.array([disc, ring, square, cross], np.float32)


def _fit_line(rng: np.random.Generator) -> None:
    click.echo("\nFitting 64 coefficients to 4,096 noisy samples by gradient descent")
    inputs = rng.standard_normal((4096, 64), np.float32)
    targets = inputs @ rng.standard_normal(64, np.float32) + rng.standard_normal(4096, np.float32)
    x, y = opwire.asarray(inputs), opwire.asarray(targets)

    with _timed(f"{_FIT_STEPS} steps on the server, one read at the end"):
        coefficients = opwire.zeros(64, dtype=opwire.float32)
        for _ in range(_FIT_STEPS):
            coefficients -= (x @ coefficients - y) @ x * (0.5 / len(inputs))
        fitted = coefficients.numpy()
    error = opwire.mean((x @ coefficients - y) ** 2).item()
    click.echo(f"  mean squared error fell from {np.mean(targets**2):.1f} to {error:.2f}")
    _require_agreement(fitted, np.linalg.lstsq(inputs, targets)[0])


def _require_agreement(result: Array, expected: Any) -> None:
    difference = np.abs(result - expected).max()
    if not difference <= _TOLERANCE:
        raise click.ClickException(f"the result differs from NumPy's by {difference:.1e}")
    click.echo(f"  agrees with NumPy to {difference:.1e}")


@contextmanager
def _timed(label: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    click.echo(f"  {label:<48}{1000 * (time.perf_counter() - start):8.1f} ms")
