"""The progress bar of a long transfer."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 1.0


class _Shown(threading.local):
    advance: Callable[[int], object] | None = None


_shown = _Shown()


@contextmanager
def transfer_progress(label: str, total: int) -> Iterator[Callable[[int], object]]:
    """Yields a function to report bytes to. Nested transfers count towards the outermost bar.

    The bar shows in a terminal or a notebook, once the transfer has lasted a second.
    """
    if _shown.advance is not None:
        yield _shown.advance
        return
    from tqdm.auto import tqdm  # noqa: PLC0415  (slow to load, and most programs never need it)

    with tqdm(
        desc=label,
        total=total,
        unit="B",
        unit_scale=True,
        unit_divisor=1024,
        delay=_QUIET_SECONDS,
        leave=False,
        disable=None,
    ) as bar:
        _shown.advance = bar.update
        try:
            yield bar.update
        finally:
            _shown.advance = None
