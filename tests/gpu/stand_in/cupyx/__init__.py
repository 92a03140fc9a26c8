from contextlib import nullcontext

from simulated.memory import empty_pinned as empty_pinned
from simulated.memory import zeros_pinned as zeros_pinned


def errstate(linalg):
    return nullcontext()
