"""The progress bar of a long transfer."""

import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_QUIET_SECONDS = 1.0


class _Progress:
    """Counts bytes, and opens its bar late: most transfers end before tqdm would have loaded."""

    def __init__(self, label: str, total: int) -> None:
        self._label = label
        self._total = total
        self._done = 0
        self._show_at = time.monotonic() + _QUIET_SECONDS if _is_watched() else float("inf")
        self._bar: Any = None

    def advance(self, nbytes: int) -> None:
        nbytes = min(nbytes, self._total - self._done)  # a resumed transfer repeats some
        self._done += nbytes
        if self._bar is not None:
            self._bar.update(nbytes)
        elif self._done < self._total and time.monotonic() >= self._show_at:
            self._bar = _open_bar(self._label, self._total, self._done)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class _Outermost(threading.local):
    progress: _Progress | None = None


_outermost = _Outermost()


@contextmanager
def transfer_progress(label: str, total: int) -> Iterator[Callable[[int], object]]:
    """Yields a function to report bytes to. Nested transfers count towards the outermost bar.

    The bar shows in a terminal or a notebook, once the transfer has lasted a second.
    """
    if _outermost.progress is not None:
        yield _outermost.progress.advance
        return
    progress = _outermost.progress = _Progress(label, total)
    try:
        yield progress.advance
        progress.advance(total)  # a notebook keeps an unfinished bar, in red
    finally:
        _outermost.progress = None
        progress.close()


def _is_watched() -> bool:
    in_notebook = "ipykernel.zmqshell" in sys.modules
    return in_notebook or bool(getattr(sys.stderr, "isatty", bool)())


def _open_bar(label: str, total: int, done: int) -> Any:
    # A notebook without ipywidgets gets a bar of text, and needs no warning about it.
    with warnings.catch_warnings(action="ignore"):
        from tqdm.auto import tqdm  # noqa: PLC0415

    return tqdm(
        desc=label,
        total=total,
        initial=done,
        unit="B",
        unit_scale=True,
        unit_divisor=1024,
        leave=False,
    )
