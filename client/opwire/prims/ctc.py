"""The recurrence of connectionist temporal classification."""

from opwire.prims import dtypes
from opwire.prims.core import (
    primitive,
    require_dtype,
    require_rank,
    require_same_dtype,
    require_shape,
)
from opwire.prims.layout import Spec
from opwire.prims.work import PER_STEP


@primitive(work=lambda emitted, *_, **__: PER_STEP * emitted.shape[0])
def ctc_paths(emitted: Spec, skips: Spec) -> Spec:
    """The log-probability of being in each state after 0, 1, 2 and up to all of the frames.

    `emitted` has the (frames, batch, states) log-probabilities. Paths start in state 0. In a frame
    they stay, move on by one, or move by two. That adds the new state's entry in `skips`, which
    is (1, batch, states) and holds 0 or -inf.
    """
    require_dtype("emitted", emitted, dtypes.FLOATING - dtypes.HALF)
    require_rank("emitted", emitted, 3, 3)
    require_same_dtype(emitted=emitted, skips=skips)
    require_shape("skips", skips, (1, *emitted.shape[1:]))
    return Spec(emitted.dtype, (emitted.shape[0] + 1, *emitted.shape[1:]))
