"""Which release of MindSpore this process follows. `differences.py` lists what that changes."""

from collections.abc import Callable
from typing import TypeVar

Value = TypeVar("Value")

VERSIONS = {"1.8": "1.8.1", "2": "2.10.0", "2.10": "2.10.0"}

# Called after each change of release.
WATCHERS: list[Callable[[], None]] = []


class AmbiguousCallError(RuntimeError):
    """The two releases give a call different values, and the program has chosen neither."""


class _Following:
    version = VERSIONS["1.8"]
    # Whether anybody asked for it. If not, release 2 refuses the calls that 1.8 reads differently.
    stated = False


def use_release(release: str | float) -> None:
    """From now on, follow release "1.8" or "2" of MindSpore, in all threads."""
    if str(release) not in VERSIONS:
        raise ValueError(f"the MindSpore release is {release!r}; expected '1.8' or '2'")
    _follow(VERSIONS[str(release)], stated=True)


def _follow(version: str, *, stated: bool) -> None:
    _Following.version, _Following.stated = version, stated
    for watcher in WATCHERS:
        watcher()


def assume_latest() -> None:
    """What `import mindspore` does under `opwire run` without `--mindspore`."""
    if not _Following.stated:
        _follow(VERSIONS["2"], stated=False)


def version() -> str:
    return _Following.version


def is_old() -> bool:
    """Whether this is 1.8. For what does not change a value, such as a dtype or an initialiser."""
    return _Following.version == VERSIONS["1.8"]


def is_assumed() -> bool:
    return not _Following.stated and not is_old()


def refusal(difference: str) -> str:
    return (
        f"{difference}. Say which release the program was written for: "
        "`opwire run --mindspore 1.8` or `opwire run --mindspore 2`"
    )


def choose(difference: str, old: Value, new: Value) -> Value:
    """`old` in 1.8 and `new` in release 2, for a call that both accept with different values."""
    if is_assumed():
        raise AmbiguousCallError(refusal(difference))
    return old if is_old() else new
