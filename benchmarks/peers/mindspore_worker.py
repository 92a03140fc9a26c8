"""Serves calls of real MindSpore over its standard streams. Runs in MindSpore's own environment.

A request is ("hold", name, args, keyword pairs, whether it updates), ("run",) or ("read",).
"""

import os
import pickle
import sys
import time

import numpy as np


def packed(value):
    """Arrays as plain data, since the two sides' releases of NumPy cannot share pickles."""
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.name, "shape": value.shape, "data": value.tobytes()}
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    return type(value)(map(packed, value)) if type(value) in (list, tuple) else value


def unpacked(value, tensor=np.asarray, dtype=np.dtype):
    if type(value) in (list, tuple):
        return type(value)(unpacked(item, tensor, dtype) for item in value)
    if not isinstance(value, dict):
        return value
    if "data" not in value:
        return dtype(value["dtype"])
    return tensor(np.frombuffer(value["data"], value["dtype"]).reshape(value["shape"]).copy())


def function_named(ops, name):
    """A function of either side's `ops`, in a form that takes and returns only dense tensors."""

    def wave(x, y):
        return ops.sin(x) * ops.exp(y)

    def csr_parts(x):
        matrix = ops.dense_to_sparse_csr(x)
        return matrix.indptr, matrix.indices, matrix.values

    if name == "grad":
        return ops.grad(wave, (0, 1))
    return csr_parts if name == "dense_to_sparse_csr" else getattr(ops, name)


def serve(requests, replies):
    import mindspore as ms  # noqa: PLC0415

    ms.set_context(device_target="CPU", mode=ms.PYNATIVE_MODE)

    def decoded(value):
        return unpacked(value, ms.Tensor, lambda name: getattr(ms, name.replace("bool", "bool_")))

    reply, results = ms.__version__, []
    while True:
        pickle.dump(reply, replies, 4)
        replies.flush()
        try:
            verb, *details = pickle.load(requests)
        except EOFError:
            return
        try:
            if verb == "hold":
                function, args = function_named(ms.ops, details[0]), decoded(details[1])
                kwargs, reply = {key: decoded(x) for key, x in details[2]}, None
                if details[3]:
                    args = [ms.Parameter(args[0]), *args[1:]]
            elif verb == "run":
                start = time.perf_counter()
                result = function(*args, **kwargs)
                parts = result if isinstance(result, (tuple, list)) else [result]
                # On the CPU `asnumpy` only waits, and copies nothing.
                results = [x.asnumpy() if isinstance(x, ms.Tensor) else x for x in parts]
                reply = len(results), time.perf_counter() - start
            else:
                reply = packed([np.asarray(x) for x in results])
        except Exception as error:
            reply = RuntimeError(f"{type(error).__name__}: {error}"[:200])


if __name__ == "__main__":
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # MindSpore prints
    serve(sys.stdin.buffer, channel)
