"""Large draws, in cache-sized pieces. Their values are those of the reference kernel."""

from numpy.random import Generator, Philox

from opwire import prims
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, Shape
from opwire.prims.random import Distribution
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.pieces import LEAST_CUT, PIECE, WORKERS, for_each
from opwire_kernels.reference.random import sample
from opwire_kernels.table import Plan, tuned

# A sample of these takes one word of the stream, so that a piece can start anywhere in it.
_ONE_WORD_EACH = ("uniform", "bernoulli")
_IN_TURN = ("normal", "exponential")
_WORDS_PER_COUNT = 4


@tuned(prims.draw)
def _draw(
    _key: Layout,
    *parameters: Layout,
    out: Layout,
    distribution: Distribution,
    shape: Shape,
    dtype: DType,
) -> Plan | None:
    is_plain = out.contiguous and out.shape == shape and all(x.size == 1 for x in parameters)
    if out.size < LEAST_CUT or not is_plain or distribution not in _ONE_WORD_EACH + _IN_TURN:
        return None

    def run(key: Array, *parameters: Array, out: Array) -> None:
        flat, numbers = out.reshape(-1), [x.reshape(()) for x in parameters]

        def fill(start: int, rng: Generator | None = None) -> None:
            rng = rng or Generator(Philox(key=key, counter=start // _WORDS_PER_COUNT))
            piece = flat[start : start + PIECE]
            sample(rng, distribution, numbers, piece.shape, piece)

        starts = range(0, flat.size, PIECE)
        if distribution in _ONE_WORD_EACH:
            for_each(iter(starts), fill)
            return
        rng = Generator(Philox(key=key))
        for start in starts:
            fill(start, rng)

    return Plan(run, temporaries=WORKERS * 3 * 8 * PIECE)
