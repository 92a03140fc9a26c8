"""Makes a long call of `np.linalg` in a process of its own, which cancellation kills.

In this process it could not be cut, nor even abandoned: NumPy's BLAS threads serve every caller,
and some of its factorisations keep the GIL.
"""

import math
import select
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from opwire.prims import dtypes
from opwire.prims.layout import Layout
from opwire_kernels import factorization_process
from opwire_kernels.arrays import Array
from opwire_kernels.cancellation import check
from opwire_kernels.host import usable_cpus

# The time of each for a square matrix, where that of LU is 1.
_WEIGHTS = {
    "det": 1, "slogdet": 1, "cholesky": 1, "solve": 1, "inv": 4, "qr": 6, "eigvalsh": 5, "eigh": 10,
    "svdvals": 12, "svd": 30, "pinv": 32, "eigvals": 25, "eig": 50,
}  # fmt: skip
# A second or two, beside which starting a process and passing it the matrix count for little.
_LONG_WORK = 2**37 * math.sqrt(usable_cpus())
_POLL_SECONDS = 0.05


def is_long(*operands: Layout | Array, name: str = "eig") -> bool:
    """Whether the function of that name would be. The default is the slowest."""
    x, weight = operands[0], _WEIGHTS[name]
    work = weight * sum(operand.size for operand in operands) * min(x.shape[-2:])
    return work * (4 if x.dtype in dtypes.COMPLEX else 1) > _LONG_WORK


def linalg(function: Callable[..., Any], *arrays: Array, **options: object) -> Any:
    """`function(*arrays, **options)`."""
    on_host = isinstance(arrays[0], np.ndarray)
    if not (on_host and is_long(*arrays, name=function.__name__)):
        return function(*arrays, **options)
    check()
    pipe, command = subprocess.PIPE, [sys.executable, "-P", factorization_process.__file__]
    # In a session of its own, a terminal's Ctrl-C reaches it only by way of cancellation.
    child = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)  # noqa: S603
    assert child.stdin and child.stdout
    try:
        factorization_process.send(child.stdin, (function.__name__, options), arrays)
        answer = select.poll()
        answer.register(child.stdout, select.POLLIN)
        while not answer.poll(1000 * _POLL_SECONDS):
            check()
        failure, results = factorization_process.receive(child.stdout)
    except (BrokenPipeError, EOFError):
        raise MemoryError("the process that was factorising the matrix was ended") from None
    finally:
        child.kill()
        with suppress(BrokenPipeError), child:  # which closes the pipes, and waits
            pass
    if failure:
        lacked_memory, message = failure
        raise (MemoryError if lacked_memory else np.linalg.LinAlgError)(message)
    return results if len(results) > 1 else results[0]
