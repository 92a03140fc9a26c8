"""aclnn's operators on resident float32 operands, at sizes from real models."""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.harness import OPWIRE, Contenders, Finished, Row, Rows, normal
from benchmarks.peers.local import PYTORCH, eager
from benchmarks.rows.kernels import Shape, size
from opwire import aclnn


def im2col(shape: Shape, k: int, s: int, p: int) -> Contenders:
    x, geometry = normal(*shape), {"kernel_size": (k, k), "stride": (s, s), "padding": (p, p)}
    return {
        OPWIRE: Finished(partial(aclnn.im2col, **geometry), x),
        PYTORCH: eager(partial(F.unfold, **geometry), x),
    }


def addr(n: int, m: int) -> Contenders:
    arrays = normal(n, m), normal(n), normal(m, seed=1)
    return {OPWIRE: Finished(aclnn.addr, *arrays), PYTORCH: eager(torch.addr, *arrays)}


def rows() -> Rows:
    for shape, k, s, p in [
        ((1, 1, 32, 32), 5, 1, 0),
        ((1, 256, 14, 14), 3, 1, 1),
        ((1, 3, 224, 224), 7, 2, 3),
        ((8, 64, 56, 56), 3, 1, 1),
    ]:
        yield Row("im2col", f"{size(shape)}, k{k} s{s} p{p}", partial(im2col, shape, k, s, p))
    for shape in [(16, 16), (768, 768), (768, 3072), (4096, 4096)]:
        yield Row("addr", size(shape), partial(addr, *shape))
