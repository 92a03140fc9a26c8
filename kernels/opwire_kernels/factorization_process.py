"""The program that reference/long_factorizations.py starts. It imports only NumPy, to be quick."""

import fcntl
import json
import os
import sys
from collections.abc import Sequence
from typing import IO, Any

import numpy as np


def send(pipe: IO[bytes], head: object, arrays: Sequence[Any] = ()) -> None:
    """A line of JSON, and then each array's bytes."""
    pipe.write(json.dumps([head, [(x.dtype.str, x.shape) for x in arrays]]).encode() + b"\n")
    for x in arrays:
        pipe.write(np.ravel(x).data)
    pipe.flush()


def receive(pipe: IO[bytes]) -> tuple[Any, list[Any]]:
    if not (line := pipe.readline()).endswith(b"\n"):
        raise EOFError
    head, specs = json.loads(line)
    arrays = [np.empty(shape, dtype) for dtype, shape in specs]
    if any(pipe.readinto(x.ravel().data) < x.nbytes for x in arrays):  # type: ignore[attr-defined]
        raise EOFError
    return head, arrays


def main() -> None:
    (name, options), arrays = receive(sys.stdin.buffer)
    # If the parent dies its pipe closes, and Linux then ends this process with SIGIO.
    fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sys.stdin, fcntl.F_SETFL, os.O_ASYNC)
    try:
        with np.errstate(all="ignore"):
            result = getattr(np.linalg, name)(*arrays, **options)
    except (np.linalg.LinAlgError, MemoryError) as error:
        send(sys.stdout.buffer, (isinstance(error, MemoryError), str(error)))
    else:
        send(sys.stdout.buffer, None, result if isinstance(result, tuple) else [result])


if __name__ == "__main__":
    main()
