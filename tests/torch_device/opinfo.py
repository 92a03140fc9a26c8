"""Runs PyTorch's own OpInfo database on the device, against the CPU.

    python -m tests.torch_device.opinfo [--gradients] [--dtype NAME] [NAME ...]

An entry passes if every sample gives the CPU's shapes, dtypes and values, within `TOLERANCE`
of its result in that dtype or in float64.
Otherwise it either raises or is wrong, and none may be wrong.
"""

import argparse
import contextlib
import os
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import opwire.torch
from opwire.torch.aten.fallback import STRICT

PASSES, RAISES, WRONG = "passes", "raises", "wrong"
# Sums in float32 depend on their order, so this is looser than the bound for one rounding.
TOLERANCE = {
    **dict.fromkeys((torch.float32, torch.complex64), 1e-4),
    **dict.fromkeys((torch.float64, torch.complex128), 1e-6),
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
}
UNDEFINED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}


def entries(dtype=torch.float32):
    return {
        op.full_name: op
        for op in op_db
        if dtype in op.supported_dtypes("cpu") and op.name not in UNDEFINED
    }


def moved(x):
    """`x` on the device, over a copy of its whole storage, so with the same strides and offset."""
    if isinstance(x, torch.Tensor):
        if x.layout is not torch.strided:
            return x.to("npu")
        count = x.untyped_storage().nbytes() // x.itemsize
        whole = x.detach().as_strided((count,), (1,), 0).to("npu")
        view = whole.as_strided(x.shape, x.stride(), x.storage_offset())
        return view.detach().requires_grad_(x.requires_grad)
    return "npu" if isinstance(x, str | torch.device) and str(x) == "cpu" else x


def _up_to_signs(name, result):
    """Eigenvectors and singular vectors are defined only up to a factor each, or a rotation."""
    if name in ("linalg.eigh", "linalg.eig"):
        return result[0], result[1].abs()
    if name in ("svd", "linalg.svd"):
        u, s, v = result
        k = s.shape[-1]
        vh = v.mH if name == "svd" else v
        return s, u[..., :k] * s[..., None, :] @ vh[..., :k, :], u.shape, v.shape
    return result


def results(op, arguments, gradients):
    x, args, kwargs = arguments
    result = _up_to_signs(op.name, op(x, *args, **kwargs))
    if not gradients:
        return result
    inputs = [t for t in tree_leaves(arguments) if torch.is_tensor(t) and t.requires_grad]
    outputs = [t for t in tree_leaves(result) if torch.is_tensor(t) and t.requires_grad]
    # Every dtype holds these exactly.
    weights = [torch.arange(t.numel()).cos().bfloat16().view(t.shape).to(t) for t in outputs]
    if not inputs or not outputs:
        return []
    return torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)


def on_cpu(result):
    return [x.detach().cpu() if torch.is_tensor(x) else x for x in tree_leaves(result)]


def _difference(actual, expected, dtype):
    try:
        for got, wanted in zip(actual, expected, strict=True):
            bound = TOLERANCE.get(getattr(wanted, "dtype", dtype), 0)
            torch.testing.assert_close(got, wanted, rtol=bound, atol=bound, equal_nan=True)
    except (AssertionError, TypeError, ValueError) as error:
        return str(error)
    return None


def converted(tree, old, new):
    def convert(x):
        if torch.is_tensor(x):
            return x.to(new) if x.dtype is old else x
        return new if x is old else x

    return tree_map(convert, tree)


def _matches_float64(op, sample, gradients, actual, dtype):
    """Whether it is the CPU that is off, by its own rounding."""
    arguments = converted((sample.input, sample.args, sample.kwargs), dtype, torch.float64)
    with contextlib.suppress(RuntimeError):
        exact = on_cpu(results(op, arguments, gradients))
        return not _difference(actual, converted(exact, torch.float64, dtype), dtype)
    return False


def check(op, dtype=torch.float32, gradients=False, most=None):
    """The entry's verdict and the reason for it, or None if it draws random numbers."""
    verdict = PASSES, ""
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=gradients))[:most]
    if draws(op, samples):
        return None
    for sample in samples:
        arguments = sample.input, sample.args, sample.kwargs
        try:
            on_device = tree_map(moved, arguments)
        except NotImplementedError as error:
            return RAISES, str(error)
        if op.name == "tensor_split":  # PyTorch wants these on the CPU
            on_device = on_device[0], sample.args, sample.kwargs
        try:
            expected = on_cpu(results(op, arguments, gradients))
        except (RuntimeError, AssertionError):
            continue
        try:
            actual = on_cpu(results(op, on_device, gradients))
            opwire.synchronize()
        except Exception as error:
            verdict = RAISES, f"{type(error).__name__}: {error}"
            continue
        difference = _difference(actual, expected, dtype)
        if difference and not _matches_float64(op, sample, gradients, actual, dtype):
            return WRONG, f"{difference} for {sample.summary()}"
    return verdict


class _Watch(TorchDispatchMode):
    """Looks at each operator, since entries put the generator's state back when they finish."""

    drew = False

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs or {})
        before = torch.get_rng_state()
        result = op(*args, **kwargs or {})
        self.drew |= not torch.equal(before, torch.get_rng_state())
        return result


def draws(op, samples):
    watch = _Watch()
    for sample in samples:
        with watch, contextlib.suppress(RuntimeError, AssertionError):
            op(sample.input, *sample.args, **sample.kwargs)
    return watch.drew


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--gradients", action="store_true")
    parser.add_argument("--dtype", default="float32", type=lambda name: getattr(torch, name))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ[STRICT] = "1"
    counts = Counter()
    for name, op in entries(options.dtype).items():
        if name not in (options.names or [name]) or (
            options.gradients and not op.supports_autograd
        ):
            continue
        if outcome := check(op, options.dtype, options.gradients):
            verdict, reason = outcome
            counts[verdict] += 1
            if verdict != PASSES:
                print(verdict, name, " ".join(reason.split())[:400], flush=True)
    print(
        f"{counts[PASSES]} of {counts.total()} deterministic entries pass; "
        f"{counts[RAISES]} raise and {counts[WRONG]} are wrong"
    )
    return bool(counts[WRONG])


if __name__ == "__main__":
    raise SystemExit(main())
