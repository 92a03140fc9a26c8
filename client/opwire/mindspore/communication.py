"""`mindspore.communication`, for a world of one process. Each collective returns its input."""

import os
from collections.abc import Sequence
from typing import Any

from opwire.mindspore.ops.primitive import REQUIRED, define_raw
from opwire.mindspore.paths import below

HCCL_WORLD_COMM_GROUP, NCCL_WORLD_COMM_GROUP = "hccl_world_group", "nccl_world_group"
# How launchers tell a process the size of its world.
_WORLD_SIZES = ("RANK_SIZE", "MS_WORKER_NUM", "OMPI_COMM_WORLD_SIZE")


class GlobalComm:
    BACKEND = "hccl"
    WORLD_COMM_GROUP = HCCL_WORLD_COMM_GROUP
    INITED = False


class ReduceOp:
    SUM, MAX, MIN, PROD = "sum", "max", "min", "prod"


def init(backend_name: str | None = None) -> None:
    """Join the world. A larger one is refused, since its processes would never meet."""
    for name in _WORLD_SIZES:
        if os.environ.get(name, "1") != "1":
            raise NotImplementedError(
                f"mindspore.communication.init: {name} is {os.environ[name]}; "
                "opwire runs a MindSpore program as one process"
            )
    GlobalComm.INITED = True


def release() -> None:
    GlobalComm.INITED = False


def get_rank(group: str = HCCL_WORLD_COMM_GROUP) -> int:
    return 0


def get_group_size(group: str = HCCL_WORLD_COMM_GROUP) -> int:
    return 1


get_local_rank, get_local_rank_size = get_rank, get_group_size


def create_group(group: str, rank_ids: Sequence[int]) -> None:
    if list(rank_ids) != [0]:
        raise ValueError(f"mindspore.communication.create_group: got {rank_ids}; expected [0]")


def destroy_group(group: str) -> None:
    """A group of one holds nothing."""


def _gathered(x: Any, **settings: Any) -> Any:
    if settings.get("root_rank"):
        raise ValueError(
            f"mindspore.ops.Broadcast: root_rank is {settings['root_rank']}; expected 0"
        )
    return tuple(part.copy() for part in x) if isinstance(x, tuple | list) else x.copy()


for _name in ("AllReduce", "ReduceScatter"):
    define_raw(_name, _gathered, op=ReduceOp.SUM, group=HCCL_WORLD_COMM_GROUP)
define_raw("AllGather", _gathered, group=HCCL_WORLD_COMM_GROUP)
define_raw("Broadcast", _gathered, root_rank=REQUIRED, group=HCCL_WORLD_COMM_GROUP)

# So that `communication.management` can be imported.
__path__: list[str] = []


def __getattr__(name: str) -> Any:
    return below("communication", name)
