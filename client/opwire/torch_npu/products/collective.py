"""Products that are fused with a collective of the ranks that `hcom` names."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from opwire.array_api.arguments import integer, require_choice
from opwire.array_api.promotion import cast, tensor, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.prims.dtypes import DType
from opwire.torch_npu.operands import as_rows, nothing, of_kind, shaped, wide_as
from opwire.torch_npu.products.quantized import half_like, npu_weight_quant_batchmatmul
from opwire.torch_npu.products.scaling import product, rescaled
from opwire.torch_npu.signatures import operator
from opwire.torch_npu.type_codes import dtype_argument

__all__ = ["npu_all_gather_base_mm", "npu_mm_all_reduce_base", "npu_mm_reduce_scatter_base"]

_OPERANDS = dtypes.FLOATING | {dtypes.int8}


class Ranks(Protocol):
    """A group of processes. Gathering and scattering go along axis 0."""

    size: int

    def all_gather(self, x: Tensor) -> Tensor: ...
    def all_reduce(self, x: Tensor) -> Tensor: ...
    def reduce_scatter(self, x: Tensor) -> Tensor: ...


# What finds a group by its name. Only `torch.distributed` has groups, and it adds itself here.
FINDERS: list[Callable[[str], Ranks]] = []


def _ranks(hcom: str, comm_mode: str | None, world_size: int | None = None) -> Ranks:
    require_choice("comm_mode", comm_mode or "ai_cpu", ("ai_cpu", "aiv"))
    if not FINDERS:
        raise ValueError(f"hcom is {hcom!r}; expected a process group's, from opwire.torch")
    ranks = FINDERS[0](hcom)
    if world_size is not None and integer("world_size", world_size) != ranks.size:
        raise ValueError(f"world_size is {world_size}; expected the group's, {ranks.size}")
    return ranks


def _matrices(x: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    x = shaped("self", x, "M", "K", kinds=_OPERANDS)
    return x, shaped("x2", x2, x.shape[1], "N", kinds=frozenset({x.dtype}), beside=x)


def _result_dtype(x: Tensor, x2_scale: Tensor | None, output_dtype: Any) -> DType:
    if (x.dtype is dtypes.int8) != (x2_scale is not None):
        raise ValueError(f"the matrices have dtype {x.dtype}; expected x2_scale with int8 alone")
    if x2_scale is None:
        return dtype_argument("output_dtype", output_dtype, x.dtype)
    usual = dtypes.bfloat16 if tensor(x2_scale).dtype in dtypes.FLOATING else dtypes.float16
    return dtype_argument(
        "output_dtype", usual if output_dtype is None else output_dtype, *dtypes.HALF
    )


@operator(served=False, unsupported="gather_index comm_turn", spelled={"x1": "self"})
def npu_all_gather_base_mm(
    self: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    gather_index: int = 0,
    gather_output: bool = True,
    comm_turn: int = 0,
    output_dtype: Any = None,
    comm_mode: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Every rank's rows times `x2`, plus `bias`; and with `gather_output` those rows.

    int8 matrices are scaled as in `npu_quant_matmul`. `x1_scale` is for this rank's rows.
    """
    (x, x2), ranks = _matrices(self, x2), _ranks(hcom, comm_mode, world_size)
    dtype = _result_dtype(x, x2_scale, output_dtype)
    if x1_scale is not None:
        x1_scale = ranks.all_gather(shaped("x1_scale", x1_scale, len(x), 1, beside=x))
    x = ranks.all_gather(x)
    y = rescaled(product(x, x2, None), None, ("x2_scale", x2_scale), ("x1_scale", x1_scale), bias)
    return cast(y, dtype), x if gather_output else nothing(x, x.dtype)


@operator(served=False, unsupported="reduce_op comm_turn")
def npu_mm_reduce_scatter_base(
    self: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    reduce_op: str = "sum",
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    comm_turn: int = 0,
    output_dtype: Any = None,
    comm_mode: str | None = None,
) -> Tensor:
    """This rank's rows of the sum over ranks of self · x2 + bias, scaled if they are int8."""
    (x, x2), ranks = _matrices(self, x2), _ranks(hcom, comm_mode, world_size)
    dtype = _result_dtype(x, x2_scale, output_dtype)
    if len(x) % ranks.size:
        raise ValueError(f"self has {len(x)} rows; expected a multiple of {ranks.size}")
    y = rescaled(product(x, x2, None), None, ("x2_scale", x2_scale), ("x1_scale", x1_scale), bias)
    return cast(ranks.reduce_scatter(y), dtype)


@operator(
    served=False,
    unsupported="reduce_op comm_quant_scale_1 comm_quant_scale_2 comm_turn group_sizes x1_dtype "
    "x2_dtype dequant_scale_dtype pertoken_scale_dtype comm_quant_mode",
)
def npu_mm_all_reduce_base(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    *,
    reduce_op: str = "sum",
    bias: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    x3: Tensor | None = None,
    dequant_scale: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    comm_quant_scale_1: Tensor | None = None,
    comm_quant_scale_2: Tensor | None = None,
    antiquant_group_size: int = 0,
    comm_turn: int = 0,
    group_sizes: Sequence[int] | None = None,
    y_dtype: Any = None,
    x1_dtype: Any = None,
    x2_dtype: Any = None,
    dequant_scale_dtype: Any = None,
    pertoken_scale_dtype: Any = None,
    comm_quant_mode: int = 0,
    comm_mode: str | None = None,
) -> Tensor:
    """The sum over ranks of x1 · x2 + bias + x3.

    With `antiquant_scale` the product is `npu_weight_quant_batchmatmul`, and with `dequant_scale`
    it is `npu_quant_matmul`.
    """
    x1, ranks = of_kind("x1", x1, _OPERANDS), _ranks(hcom, comm_mode)
    require_rank("x1", x1.layout.spec, 2, 3)
    x, is_int8 = as_rows(x1), x1.dtype is dtypes.int8
    if is_int8 != (dequant_scale is not None):
        raise ValueError(f"x1 has dtype {x.dtype}; expected dequant_scale with int8 alone")
    usual = half_like(dequant_scale) if is_int8 else x.dtype
    dtype = dtype_argument("y_dtype", y_dtype, usual, *dtypes.HALF, dtypes.float32)
    if antiquant_scale is not None:
        sums = npu_weight_quant_batchmatmul(
            wide(of_kind("x1", x)),
            x2,
            antiquant_scale,
            antiquant_offset,
            antiquant_group_size=antiquant_group_size,
        )
    elif antiquant_offset is not None or antiquant_group_size:
        raise ValueError("got antiquant_offset or antiquant_group_size; expected antiquant_scale")
    else:
        sums = product(*_matrices(x, x2), None)
    y = rescaled(
        sums, None, ("dequant_scale", dequant_scale), ("pertoken_scale", pertoken_scale), bias
    )
    y = y.reshape(*x1.shape[:-1], y.shape[1])
    return cast(ranks.all_reduce(y if x3 is None else y + wide_as(y, "x3", x3, *y.shape)), dtype)
