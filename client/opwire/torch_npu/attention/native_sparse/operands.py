"""What the operators share: packed sequences in training, and paged caches in inference."""

from typing import NamedTuple, Self

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import at_least, integers, require_choice
from opwire.array_api.dispatch import bind
from opwire.array_api.tensor import Tensor
from opwire.prims.core import require_rank
from opwire.torch_npu.attention.layouts import Lengths, Packing, Sizes, by_heads, laid_out
from opwire.torch_npu.attention.pages import table_of
from opwire.torch_npu.operands import of_kind, shaped


class Pages(NamedTuple):
    """A table of each sample's blocks, and how many of their tokens count."""

    table: Tensor
    size: int
    lengths: Sizes

    @classmethod
    def of(cls, table: Tensor | None, size: int, lengths: tuple[str, Lengths], x: Tensor) -> Self:
        if table is None or lengths[1] is None:
            raise ValueError(f"block_table or {lengths[0]} is None; expected both")
        table, size = (
            table_of("block_table", table, len(x), x),
            at_least(1, "page_block_size", size),
        )
        return cls(table, size, Sizes.of(*lengths, len(x), table.shape[1] * size, x))

    def cache(self, name: str, x: Tensor, heads: int) -> Tensor:
        """As (blocks, block size, N, D), where its heads may have been joined."""
        x = of_kind(name, x, beside=self.table)
        require_rank(name, x.layout.spec, 3, 4)
        x = by_heads(name, x, "BSND" if x.ndim == 4 else "BSH", heads).transpose(0, 2, 1, 3)
        return shaped(name, x, "blocks", self.size, heads, "D")

    def located(self, cache: Tensor, places: Tensor, is_real: Tensor) -> tuple[Tensor, Tensor]:
        """The block and the row of each sample's `places`, or 0 where they are not real."""
        places = xp.where(is_real, places, 0)
        blocks = xp.take_along_axis(self.table, places.reshape(len(places), -1) // self.size)
        blocks = xp.where(is_real, blocks.reshape(places.shape), 0)
        return bind(prims.checked_ids, blocks, count=len(cache)), places % self.size


def packed_operands(
    operands: tuple[Tensor, Tensor, Tensor], heads: int, ends: Lengths, keys: tuple[str, Lengths]
) -> tuple[Tensor, Tensor, Tensor, Packing, Packing]:
    """The arguments of `Scoring.packed`."""
    query = by_heads("query", operands[0], "TND", at_least(1, "head_num", heads))
    kinds = frozenset({query.dtype})
    key = shaped("key", operands[1], "T", "N", query.shape[3], kinds=kinds)
    value = shaped("value", operands[2], *key.shape[:2], "D", kinds=kinds)
    key, value = by_heads("key", key, "TND"), by_heads("value", value, "TND")
    if not key.shape[1] or heads % key.shape[1]:
        raise ValueError(f"key has {key.shape[1]} heads; expected a divisor of {heads}")
    queries = Packing.by_ends("actual_seq_qlen", ends, query)
    return query, key, value, queries, Packing.by_ends(*keys, key, len(queries))


def one_step(query: Tensor, layout: str, heads: int, lengths: Lengths) -> Tensor:
    """One query for each sample, as (B, N, 1, D)."""
    require_choice("layout", layout, ("BSH", "BSND", "TND"))
    query = by_heads("query", query, layout, at_least(1, "head_num", heads))
    query = shaped(
        "query", xp.swapaxes(query, 0, 2) if layout == "TND" else query, "B", "N", 1, "D"
    )
    if lengths is not None and set(integers("actual_seq_qlen", lengths)) - {1}:
        raise ValueError(f"actual_seq_qlen is {lengths}; expected one query for each sample")
    return query


def step_laid_out(x: Tensor, layout: str) -> Tensor:
    return laid_out(xp.swapaxes(x, 0, 2) if layout == "TND" else x, layout)
