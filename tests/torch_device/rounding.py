"""Measures the rounding error of 16-bit operators on the device and on the CPU, against float64.

    python -m tests.torch_device.rounding [--dtype NAME] [--samples COUNT] [--scale X] [NAME ...]

It lists each entry of PyTorch's OpInfo database whose values or gradients are further off here.
"""

import argparse
import warnings

import torch
from torch.utils._pytree import tree_map

from tests.torch_device import opinfo
from tests.torch_device.accuracy import error, is_as_accurate

# Sixteen bits make many equal values, among which these may name another position.
PICK_AMONG_EQUALS = {"argsort", "kthvalue", "mode", "msort", "sort", "topk"}


def _scaled(x, dtype, scale):
    if scale == 1 or not torch.is_tensor(x) or x.dtype is not dtype:
        return x
    return (x.detach() * scale).requires_grad_(x.requires_grad)


def errors(op, dtype, gradients, most, scale=1):
    """The total errors of the device and the CPU, over the samples that both take."""
    totals = torch.zeros(2, dtype=torch.float64)
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=gradients))
    samples = samples[:: len(samples) // most + 1]
    for sample in [] if opinfo.draws(op, samples) else samples:
        arguments = sample.input, sample.args, sample.kwargs
        arguments = tree_map(lambda x: _scaled(x, dtype, scale), arguments)
        try:
            exact, *rounded = [
                opinfo.on_cpu(opinfo.results(op, given, gradients))
                for given in (
                    opinfo.converted(arguments, dtype, torch.float64),
                    tree_map(opinfo.moved, arguments),
                    arguments,
                )
            ]
        except Exception:  # what raises is for `opinfo.py` to list
            continue
        for right, *both in zip(exact, *rounded, strict=True):
            if (
                torch.is_tensor(right)
                and not right.is_sparse
                and all(x.shape == right.shape for x in both)
            ):
                totals += torch.tensor([error(x, right, dtype) for x in both])
    return totals.tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dtype", default="bfloat16", type=lambda name: getattr(torch, name))
    parser.add_argument("--samples", default=8, type=int)
    parser.add_argument("--scale", default=1, type=float, help="a factor for every input")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    checked = worse = 0
    for name, op in opinfo.entries(options.dtype).items():
        if name not in (options.names or [name]) or name in PICK_AMONG_EQUALS:
            continue
        for gradients in (False, True)[: 1 + op.supports_autograd]:
            ours, theirs = errors(op, options.dtype, gradients, options.samples, options.scale)
            checked += 1
            if not is_as_accurate(ours, theirs):
                worse += 1
                print(name + " gradient" * gradients, f"{ours:.1f} > {theirs:.1f}", flush=True)
    print(f"{worse} of {checked} values and gradients are less accurate than on the CPU")
    return bool(worse)


if __name__ == "__main__":
    raise SystemExit(main())
