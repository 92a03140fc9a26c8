"""Rough cycles that a convolution into planes takes, by what its vectors hold."""

from typing import NamedTuple

from opwire_kernels.cpu.native import LANES, ceil_div
from opwire_kernels.cpu.products.contraction import IN_PLACE_ROWS, PANEL, TILE_ROWS

# Two multiply-adds start in a cycle, but a term of a tile waits for the last: floats, then pairs.
_RATE, _LATENCIES = 2, (4.5, 6)
# For a vector: to transpose it on its way out, and to pack it from adjacent or spaced pixels.
_TRANSPOSING, _PACKING, _PACKING_SPACED = 8, 3, 6
# To start a panel and each row of it, and to pair a word of the weight.
_PANEL_START, _ROW_START, _PAIRING = 200, 3, 2


class Layer(NamedTuple):
    """One group. Its results are `lines` runs of `width` pixels, which lie `step` inputs apart."""

    filters: int
    words: int
    lines: int
    width: int
    step: int
    pairs: bool

    def _term(self, rows: int, columns: int) -> float:
        waiting = ceil_div(rows, TILE_ROWS) * _LATENCIES[self.pairs]
        panels, rest = divmod(columns, PANEL)
        whole, last = (max(rows * ceil_div(n, LANES) / _RATE, waiting) for n in (PANEL, rest))
        return panels * whole + bool(rest) * last

    def across_filters(self) -> float:
        pixels = self.lines * self.width
        transposing = pixels * ceil_div(self.filters, LANES) * _TRANSPOSING
        return self.words * self._term(pixels, self.filters) + transposing

    def across_pixels(self) -> float:
        packing = _PACKING * (self.filters > IN_PLACE_ROWS) if self.step == 1 else _PACKING_SPACED
        term = self._term(self.filters, self.width) + packing * ceil_div(self.width, LANES)
        starts = ceil_div(self.width, PANEL) * (_PANEL_START + _ROW_START * self.filters)
        pairing = self.pairs * self.filters * self.words * _PAIRING
        return self.lines * (self.words * term + starts) + pairing
