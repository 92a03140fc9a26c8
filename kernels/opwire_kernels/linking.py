"""How a device runs a stretch of a batch's calls as one step.

A signature's **routine** is what a call of it runs. Linking gives each operand of each call a place
in a slot, and the result is a **tape**. Its slots are the arena, the buffers that it is given, the
constants, and the results that outlast it, in that order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from opwire.prims.layout import Layout
from opwire_kernels.arrays import Array
from opwire_kernels.table import Plan


class Linked(NamedTuple):
    """A range of calls whose operands have places. Nothing is yet known of the given buffers."""

    # The position of the first call that it leaves out.
    stop: int
    places: bytes
    # For scratch, and for the results that only these calls see.
    arena_bytes: int
    # The most that its calls would add to the bytes in tensors if they ran one by one, less the
    # results that outlast it. Freeing a given buffer on the way can make this negative.
    peak_excess: int
    # The handles that it reads and does not make, how many bytes each must have, and the positions
    # among them of those that it writes to.
    given: list[int]
    needs: list[int]
    written: list[int]
    constants: list[bytes]
    # The handles of all its results, then of those that outlast it, with their layouts.
    made: list[int]
    results: list[int]
    layouts: list[Layout]
    # For each op that could use a prepacked weight: its position on the tape, the weight's position
    # among the given buffers, and its offset in elements.
    packable: list[tuple[int, int, int]]

    @property
    def slots(self) -> int:
        return 1 + len(self.given) + len(self.constants) + len(self.results)


class Tape(Protocol):
    """It keeps no block alive."""

    def bind(
        self, blocks: list[Any], starts: list[int], positions: list[int], packed: list[Array | None]
    ) -> None:
        """Give each slot a block and any a start in it, and the ops at `positions` their forms."""

    def run(self, first: int, stop: int, seconds: float) -> int:
        """Run ops until `stop` or for about `seconds`. Returns the next one. Raises `OpError`."""

    def arrays(self, position: int) -> list[Array]:
        """An op's inputs and then its outputs."""


class Linker(Protocol):
    def routine(
        self,
        plan: Plan | None,
        inputs: Sequence[Layout],
        outputs: Sequence[Layout],
        counts: Array | None,
    ) -> object:
        """With no plan, it writes the second half of its inputs into the first.

        It adds its calls and their nanoseconds to any `counts`, which holds two int64s.
        """

    def last_uses(self, calls: Sequence[Any]) -> dict[int, int]:
        """The position of the last of `calls` that has each handle among its `inputs`."""

    def link(
        self,
        calls: Sequence[Any],
        routines: Sequence[object],
        first: int,
        stop: int,
        freed: set[int],
        last_uses: dict[int, int],
        most_bytes: int,
    ) -> Linked:
        """Link a range of calls, up to the first that is wrong or takes too much memory."""

    def tape(self, routines: Sequence[object], places: bytes, slots: int) -> Tape:
        """`places` has two int64s, a slot and a byte in it, for each operand and each scratch."""
