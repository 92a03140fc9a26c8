"""Finds the safetensors files of a checkpoint, from its index or its folder."""

import re
from pathlib import Path, PureWindowsPath

import msgspec

INDEX_SUFFIX = ".safetensors.index.json"

_NUMBERED = re.compile(r"(.*)-(\d+)-of-(\d+)\.safetensors", re.IGNORECASE)


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def is_index(path: Path) -> bool:
    return path.name.lower().endswith(INDEX_SUFFIX)


def read_index(path: Path) -> dict[str, Path]:
    """The file of each tensor."""
    try:
        names = msgspec.json.decode(path.read_text("utf-8-sig"), type=_Index).weight_map
    except ValueError as error:
        raise ValueError(f"{path} is not an index of safetensors files: {error}") from None
    for name in set(names.values()):
        # By its text alone, since a model cache keeps each file as a link out of the folder.
        # Windows' rules know both separators, and drives.
        shard = PureWindowsPath(name)
        if shard.anchor or ".." in shard.parts or shard.suffix.lower() != ".safetensors":
            raise ValueError(f"{path} names {name!r}; expected a .safetensors file in its folder")
    return {key: path.parent / name for key, name in names.items()}


def checkpoint_in(folder: Path) -> list[Path]:
    """The folder's one index, or else its one file or its one whole set of numbered shards."""
    # A name that starts with a dot is a draft, or macOS's notes on another file.
    files = sorted(x for x in folder.iterdir() if not x.name.startswith("."))
    found = [x for x in files if is_index(x)]
    found = found or [x for x in files if x.suffix.lower() == ".safetensors"]
    if not found:
        raise FileNotFoundError(f"opwire.load: the folder {folder} has no .safetensors file")
    shards = [match for x in found if (match := _NUMBERED.fullmatch(x.name))]
    if len(shards) == len(found) and len({(x[1], x[3]) for x in shards}) == 1:
        count, numbers = int(shards[0][3]), {int(x[2]) for x in shards}
        # Some writers count from 0, and then may end at the count.
        if len(numbers) < count or numbers != set(range(min(numbers), max(numbers) + 1)):
            raise FileNotFoundError(
                f"opwire.load: the folder {folder} has only {len(numbers)} of {count} shards"
            )
    elif len(found) > 1:
        names = ", ".join(x.name for x in found[:4])
        raise ValueError(f"{folder} holds several checkpoints, such as {names}; name one of them")
    return found
