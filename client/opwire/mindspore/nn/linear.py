"""Dense, convolutional and embedding layers."""

import math
from typing import Any, ClassVar

import opwire.array_api as xp
from opwire import nn
from opwire.array_api.arguments import at_least, integers, require_choice
from opwire.array_api.promotion import cast
from opwire.mindspore import ops, release
from opwire.mindspore.dtype import Type, element_of, float32
from opwire.mindspore.initializers import Uniform, initializer
from opwire.mindspore.nn.activations import get_activation
from opwire.mindspore.nn.cell import Cell
from opwire.mindspore.nn.simple import require_rank
from opwire.mindspore.parameters import Parameter
from opwire.mindspore.tensors import Tensor, lifted
from opwire.nn.geometry import per_axis
from opwire.prims.layout import Shape

__all__ = [
    "Conv1d", "Conv1dTranspose", "Conv2d", "Conv2dTranspose", "Conv3d", "Conv3dTranspose", "Dense",
    "Embedding", "EmbeddingLookup", "Linear",
]  # fmt: skip


class Weighted(Cell):
    def _value_of(self, name: str) -> Any:
        """A parameter as opwire's tensor, in the dtype that `to_float` asked for."""
        if (parameter := getattr(self, name)) is None or (name == "bias" and not self.has_bias):
            return None
        value = parameter.to_opwire()
        return cast(value, element_of(self._float_type)) if self._float_type else value

    def _make_weights(
        self, shape: Shape, biases: int | None, weight_init: Any, bias_init: Any, dtype: Type
    ) -> None:
        spread = Uniform(1 / math.sqrt(math.prod(shape[1:])))
        defaults = ("normal", "zeros") if release.is_old() else (spread, spread)
        weight_init = defaults[0] if weight_init is None else weight_init
        bias_init = defaults[1] if bias_init is None else bias_init
        self.weight = Parameter(initializer(weight_init, shape, dtype), "weight")
        self.bias = (
            None if biases is None else Parameter(initializer(bias_init, biases, dtype), "bias")
        )
        self.has_bias = biases is not None


class Dense(Weighted):
    _operators: ClassVar = {
        "activation_flag": lambda self: self.activation is not None,
        "bias_add": lambda _: ops.BiasAdd(),
        "matmul": lambda _: ops.MatMul(transpose_b=True),
        "reshape": lambda _: ops.Reshape(),
        "shape_op": lambda _: ops.Shape(),
    }

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        weight_init: Any = None,
        bias_init: Any = None,
        has_bias: bool = True,
        activation: Any = None,
        dtype: Type = float32,
    ) -> None:
        super().__init__()
        self.in_channels = at_least(1, "Dense: in_channels", in_channels)
        self.out_channels = at_least(1, "Dense: out_channels", out_channels)
        biases = out_channels if has_bias else None
        self._make_weights((out_channels, in_channels), biases, weight_init, bias_init, dtype)
        self.activation = get_activation(activation)

    def construct(self, x: Tensor) -> Any:
        y = self._product(x)
        return y if self.activation is None else self.activation(y)

    @lifted
    def _product(self, x: xp.Tensor) -> xp.Tensor:
        return nn.linear(x, self._value_of("weight"), self._value_of("bias"))

    def extend_repr(self) -> str:
        return (
            f"input_channels={self.in_channels}, output_channels={self.out_channels}, "
            f"has_bias={self.has_bias}"
        )


class Linear(Dense):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        weight_init: Any = None,
        bias_init: Any = None,
        dtype: Type | None = None,
    ) -> None:
        super().__init__(
            in_features, out_features, weight_init, bias_init, bias, None, dtype or float32
        )
        self.in_features, self.out_features = in_features, out_features


class _Conv(Weighted):
    """A layer over one axis keeps its weight and settings as those over two, the first being 1."""

    _rank, _is_transposed = 2, False
    _operators: ClassVar = {
        "bias_add": lambda _: ops.BiasAdd(),
        "conv2d": lambda self: lifted(self._with_weight),
        "conv3d": lambda self: lifted(self._with_weight),
    }

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        pad_mode: str = "same",
        padding: Any = 0,
        dilation: Any = 1,
        group: int = 1,
        has_bias: bool = False,
        weight_init: Any = None,
        bias_init: Any = None,
        data_format: str | None = None,
        dtype: Type = float32,
    ) -> None:
        super().__init__()
        name, rank = self.cls_name, self._rank
        require_choice(f"{name}: pad_mode", pad_mode.lower(), ("same", "valid", "pad"))
        layout = "NCDHW" if rank == 3 else "NCHW"
        require_choice(f"{name}: data_format", data_format or layout, (layout,))
        if pad_mode.lower() != "pad" and any(integers(f"{name}: padding", padding)):
            raise ValueError(f"{name}: padding is {padding}; expected 0, or pad_mode='pad'")
        self.group = at_least(1, f"{name}: group", group)
        self.in_channels = at_least(1, f"{name}: in_channels", in_channels)
        self.out_channels = at_least(1, f"{name}: out_channels", out_channels)
        if in_channels % group or out_channels % group:
            raise ValueError(
                f"{name}: group is {group}; expected a divisor of {in_channels} and {out_channels}"
            )
        lead = (1,) * (rank == 1)
        self.kernel_size = lead + per_axis(f"{name}: kernel_size", kernel_size, rank)
        self.stride = lead + per_axis(f"{name}: stride", stride, rank)
        self.dilation = lead + per_axis(f"{name}: dilation", dilation, rank)
        self.pad_mode, self.padding = pad_mode.lower(), padding
        self.weight_init, self.bias_init = weight_init, bias_init
        if rank == 1 and isinstance(weight_init, Tensor) and weight_init.ndim == 3:
            weight_init = weight_init[:, :, None]
        first, second = (in_channels, out_channels)[:: 1 if self._is_transposed else -1]
        shape = (first, second // group, *self.kernel_size)
        self._make_weights(shape, out_channels if has_bias else None, weight_init, bias_init, dtype)

    def _borders(self) -> list[Shape]:
        ends = per_axis("padding", self.padding, 2 * self._rank)
        return list(zip(ends[::2], ends[1::2], strict=True))

    @lifted
    def construct(self, x: xp.Tensor) -> xp.Tensor:
        rank, weight = self._rank, self._value_of("weight")
        require_rank(self, x.shape, rank + 2)
        weight = weight[:, :, 0] if rank == 1 else weight
        return self._with_weight(x, weight, self._value_of("bias"))

    def _with_weight(self, x: xp.Tensor, weight: xp.Tensor, bias: Any = None) -> xp.Tensor:
        stride, gaps = self.stride[-self._rank :], self.dilation[-self._rank :]
        padding: Any = self._borders() if self.pad_mode == "pad" else self.pad_mode
        convolve = (nn.conv1d, nn.conv2d, nn.conv3d)[self._rank - 1]
        return convolve(x, weight, bias, stride, padding, gaps, self.group)

    def extend_repr(self) -> str:
        names = ("kernel_size", "stride", "pad_mode", "padding", "dilation", "group", "has_bias")
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"input_channels={self.in_channels}, output_channels={self.out_channels}, {settings}"


class _ConvTranspose(_Conv):
    _is_transposed = True
    # Where `output_padding` comes among the positional arguments, if it does.
    _output_padding_place: int | None = None

    def __init__(self, *args: Any, output_padding: Any = 0, **kwargs: Any) -> None:
        given, place = list(args), self._output_padding_place
        if place is not None and len(given) > place:
            added_later = self._rank == 2  # so 1.8 has `dilation` in its place
            difference = "Conv2dTranspose's 7th argument is dilation in 1.8, output_padding in 2"
            if not added_later or release.choose(difference, False, True):
                output_padding = given.pop(place)
        super().__init__(*given, **kwargs)
        self.output_padding = output_padding

    def _with_weight(self, x: xp.Tensor, weight: xp.Tensor, bias: Any = None) -> xp.Tensor:
        stride, gaps = self.stride[-self._rank :], self.dilation[-self._rank :]
        rank, borders = self._rank, self._borders()
        extras = added = per_axis("output_padding", self.output_padding, rank)
        excess = [
            (n - 1) * gap + 1 - s for n, gap, s in zip(weight.shape[2:], gaps, stride, strict=True)
        ]
        if self.pad_mode == "same":
            borders = [(max(n, 0) // 2, max(n, 0) - max(n, 0) // 2) for n in excess]
        if self.pad_mode != "pad":
            extras = tuple(max(-n, 0) for n in excess)
        elif rank == 2:
            extras = (0, 0)
        convolve = (nn.conv_transpose1d, nn.conv_transpose2d, nn.conv_transpose3d)[rank - 1]
        y = convolve(x, weight, bias, stride, borders, extras, self.group, gaps)
        # Over two axes, MindSpore's output padding is plain zeros.
        return xp.pad(y, [(0, n) for n in (0, 0, *added)]) if rank == 2 and any(added) else y


class Conv1d(_Conv):
    _rank = 1


class Conv2d(_Conv):
    pass


class Conv3d(_Conv):
    _rank = 3


class Conv1dTranspose(_ConvTranspose):
    _rank = 1


class Conv2dTranspose(_ConvTranspose):
    _output_padding_place = 6


class Conv3dTranspose(_ConvTranspose):
    _rank, _output_padding_place = 3, 8


class Embedding(Weighted):
    def __init__(
        self,
        vocab_size: int,
        embedding_size: int,
        use_one_hot: bool = False,
        embedding_table: Any = "normal",
        dtype: Type = float32,
        padding_idx: int | None = None,
    ) -> None:
        super().__init__()
        self.vocab_size, self.embedding_size = vocab_size, embedding_size
        self.use_one_hot, self.dtype, self.padding_idx = use_one_hot, dtype, padding_idx
        table = initializer(embedding_table, (vocab_size, embedding_size))
        self.embedding_table = Parameter(table, "embedding_table")
        if padding_idx is not None:  # It starts at zero, but is trained as the other rows are.
            self.embedding_table.to_opwire()[padding_idx] = 0

    @lifted
    def construct(self, ids: xp.Tensor) -> xp.Tensor:
        return nn.embedding(ids, self._value_of("embedding_table"))

    def extend_repr(self) -> str:
        return f"vocab_size={self.vocab_size}, embedding_size={self.embedding_size}"


class EmbeddingLookup(Embedding):
    """An embedding. The settings that place and slice its table change no value."""

    BATCH_SLICE, FIELD_SLICE = "batch_slice", "field_slice"
    TABLE_ROW_SLICE, TABLE_COLUMN_SLICE = "table_row_slice", "table_column_slice"

    def __init__(
        self,
        vocab_size: int,
        embedding_size: int,
        param_init: Any = "normal",
        target: str = "CPU",
        slice_mode: str = BATCH_SLICE,
        manual_shapes: Any = None,
        max_norm: float | None = None,
        sparse: bool = True,
        vocab_cache_size: int = 0,
        dtype: Type = float32,
    ) -> None:
        table = initializer(param_init, (vocab_size, embedding_size), dtype)
        super().__init__(vocab_size, embedding_size, embedding_table=table, dtype=dtype)
        self.max_norm = max_norm

    @lifted
    def construct(self, indices: xp.Tensor) -> xp.Tensor:
        rows = nn.embedding(indices, self._value_of("embedding_table"))
        if self.max_norm is None:
            return rows
        return nn.normalize(rows, 2, -1, eps=self.max_norm) * self.max_norm
