"""Real MindSpore in a process of its own, since it needs an older NumPy than opwire does."""

import atexit
import os
import pickle
import subprocess
from typing import Any

import numpy as np

from benchmarks.peers import mindspore_worker
from benchmarks.peers.mindspore_worker import packed, unpacked

# The interpreter of an environment that has MindSpore.
PYTHON = os.environ.get("MINDSPORE_PYTHON", "")


class MindSpore:
    """Holds one call at a time. Its errors come back as RuntimeError, and a crash as EOFError."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [PYTHON, "-I", mindspore_worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"GLOG_v": "3"},
        )
        atexit.register(self._process.communicate)
        self.version = pickle.load(self._process.stdout)

    def _ask(self, *request: Any) -> Any:
        pickle.dump(request, self._process.stdin, 4)
        self._process.stdin.flush()
        if isinstance(reply := pickle.load(self._process.stdout), Exception):
            raise reply
        return reply

    def hold(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        updates = name != "scatter_nd" and name.startswith(("scatter_", "assign", "index_add"))
        self._ask("hold", name, packed(args), packed(list(kwargs.items())), updates)

    def run(self) -> list["Output"]:
        """Make the held call and wait for it. The results stay there until they are read."""
        return [Output(self, place) for place in range(self._ask("run")[0])]

    def seconds(self) -> float:
        """Make the held call, and return how long it took by that process's own clock."""
        return self._ask("run")[1]

    def read(self) -> list[np.ndarray]:
        return unpacked(self._ask("read"))


class Output:
    def __init__(self, peer: MindSpore, place: int) -> None:
        self._peer, self._place = peer, place

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._peer.read()[self._place], dtype)
