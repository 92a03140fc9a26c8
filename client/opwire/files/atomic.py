"""Replaces a file whole or not at all."""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` if the block succeeds."""
    target = path.resolve()  # through a symbolic link, as `open` would go
    target.parent.stat()  # so that a missing folder is named, and not the temporary one
    if target.exists():
        target.open("r+b").close()  # a rename would pass over a read-only file's protection
    with tempfile.TemporaryDirectory(prefix=".opwire-", dir=target.parent) as folder:
        draft = Path(folder, "draft")
        draft.touch()
        # Taken first, since a writer may put a private file in the draft's place.
        mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(target)


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's entries, are on the disk. Not on Windows."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
