"""Release 2 gives views where 1.8 gives copies.

That shows only when one of two tensors that share memory is written. So while no release has been
chosen, the views are tracked, and such a write is refused. A Parameter is also updated in many
other ways, so it is the use of its view after an update that is refused.
"""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opwire.array_api.indexing import select
from opwire.array_api.tensor import Tensor
from opwire.mindspore import release
from opwire.runtime.buffers import Buffer

FUNCTIONS = frozenset(
    """
    broadcast_to chunk contiguous diagonal expand expand_as expand_dims flatten getitem moveaxis
    movedim narrow permute ravel reshape reshape_as select split squeeze swapaxes swapdims t
    tensor_split transpose unbind unflatten unsqueeze unstack view view_as
    """.split()  # noqa: SIM905
)

# By the id of a buffer and then of each live view of it: the view, and what it was made from.
_families: dict[int, dict[int, tuple[ref[Any], ...]]] = {}
# For each Parameter's buffer that has had a view, how many of its writes were not updates.
_plain_writes: WeakKeyDictionary[Buffer, int] = WeakKeyDictionary()


def updates_of(buffer: Buffer) -> int:
    return buffer.version - _plain_writes.setdefault(buffer, 0)


def note_plain_write(buffer: Buffer, version_before: int) -> None:
    """Excuse a write that means the same in both releases, or that only release 2 has."""
    if _plain_writes and buffer in _plain_writes:
        _plain_writes[buffer] += buffer.version - version_before


def check_read(buffer: Buffer, updates: int) -> None:
    """`updates` is what `updates_of` gave when the view was made."""
    if updates_of(buffer) != updates:
        release.choose(
            "this tensor was sliced or reshaped from a Parameter that has since been updated: "
            "in release 2 it has the new values, and in 1.8 the old",
            None,
            None,
        )


def note(base: Any, results: Iterable[Any]) -> None:
    """Track those of `results` that share the memory of `base`. All are MindSpore's tensors."""
    buffer = base.to_opwire().buffer
    for view in results:
        if view.to_opwire().buffer is buffer:
            _track(id(buffer), view, base)


def _track(key: int, view: Any, base: Any) -> None:
    family, name = _families.setdefault(key, {}), id(view)

    def forget(_: object) -> None:
        family.pop(name, None)
        if not family:
            _families.pop(key, None)

    # A base that is a view has an entry of its own, for as long as it lives.
    family[name] = (ref(view, forget), family[id(base)][1] if id(base) in family else ref(base))


def _footprint(x: Tensor, origin: Any) -> Any:
    """An array that lies as `x` does. NumPy compares its addresses, and reads none of them."""
    return as_strided(as_strided(origin, (x.offset + 1,))[-1:], x.shape, x.layout.strides)


def check_write(target: Any, key: Any, value: Any) -> None:
    x = target.to_opwire()
    family = _families.get(id(x.buffer))
    if not family:
        return
    origin = np.empty(1, np.uint8)
    written = _footprint(select(x, key)[0], origin)
    for other in [link() for links in list(family.values()) for link in links]:
        if other is None or other is target or other is value:
            continue
        y = other.to_opwire()
        if y.buffer is x.buffer and np.shares_memory(written, _footprint(y, origin)):
            release.choose(
                "this tensor was sliced or reshaped from another, or another from it: "
                "in release 2 a write changes both, and in 1.8 only one",
                None,
                None,
            )
