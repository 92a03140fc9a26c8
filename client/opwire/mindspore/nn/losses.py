"""Losses."""

from typing import Any, ClassVar

import opwire.array_api as xp
from opwire import nn
from opwire.array_api.arguments import require_choice
from opwire.array_api.promotion import cast
from opwire.mindspore import ops, release
from opwire.mindspore.dtype import float32
from opwire.mindspore.later import FUNCTIONS
from opwire.mindspore.nn.cell import Cell
from opwire.mindspore.nn.simple import layer
from opwire.mindspore.tensors import Tensor
from opwire.prims import dtypes


def _reduced(loss: xp.Tensor, reduction: str) -> xp.Tensor:
    require_choice("reduction", reduction, ("mean", "sum", "none"))
    return loss if reduction == "none" else loss.sum() if reduction == "sum" else loss.mean()


class LossBase(Cell):
    _operators: ClassVar = {
        "mul": lambda _: ops.Mul(),
        "reduce_mean": lambda _: ops.ReduceMean(),
        "reduce_sum": lambda _: ops.ReduceSum(),
    }

    def __init__(self, reduction: str | None = "mean") -> None:
        super().__init__()
        self.reduction = reduction = reduction or "none"
        require_choice(f"{self.cls_name}: reduction", reduction, ("mean", "sum", "none"))
        self.average, self.reduce = reduction != "sum", reduction != "none"

    def get_axis(self, x: Tensor) -> tuple[int, ...]:
        return tuple(range(x.ndim))

    def get_loss(self, x: Tensor, weights: Any = 1.0) -> Any:
        loss = x.astype(float32) * weights
        if self.reduce:
            loss = loss.mean() if self.average else loss.sum()
        return loss.astype(x.dtype)


def _softmax_cross_entropy(x: xp.Tensor, y: xp.Tensor, sparse: bool, reduction: Any) -> xp.Tensor:
    if not sparse:
        return _reduced(-(cast(y, x.dtype) * nn.log_softmax(x)).sum(-1), reduction or "none")
    if reduction == "mean":
        return nn.cross_entropy(x, y.reshape(-1))
    # MindSpore goes through one-hot rows here, so a label out of range has no loss.
    known = (y >= 0) & (y < x.shape[-1])
    return nn.cross_entropy(x, xp.where(known, cast(y, dtypes.int64), -100), reduction=reduction)


def _binary(x: xp.Tensor, y: xp.Tensor, weight: xp.Tensor | None, reduction: Any) -> xp.Tensor:
    difference = "BCELoss does not reduce by default in 1.8, and takes the mean in 2"
    reduction = reduction or release.choose(difference, "none", "mean")
    return nn.binary_cross_entropy(x, y, weight, reduction=reduction)


def _with_logits(x: xp.Tensor, y: xp.Tensor, reduction: Any, weight: Any, pos_weight: Any) -> Any:
    return nn.binary_cross_entropy_with_logits(
        x, y, weight, reduction=reduction, pos_weight=pos_weight
    )


def _smooth_l1(x: xp.Tensor, y: xp.Tensor, beta: float, reduction: Any) -> xp.Tensor:
    return nn.smooth_l1_loss(x, y, reduction=reduction, beta=beta)


def _dice(x: xp.Tensor, y: xp.Tensor, smooth: float) -> xp.Tensor:
    return 1 - 2 * (x * y).sum() / ((x * x).sum() + (y * y).sum() + smooth)


def _focal(x: xp.Tensor, y: xp.Tensor, weight: Any, gamma: float, reduction: str) -> xp.Tensor:
    x, y = x.reshape(*x.shape[:2], -1), y.reshape(*y.shape[:2], -1)
    logs = nn.log_softmax(x, 1)
    terms = -((1 - xp.exp(logs)) ** gamma) * logs * (1 if weight is None else weight[:, None])
    if y.shape[1] == 1:
        return _reduced(xp.take_along_axis(terms, cast(y, dtypes.int64), 1).mean((1, 2)), reduction)
    return _reduced((terms * cast(y, x.dtype)).mean(-1), reduction)


def _cosine(x1: xp.Tensor, x2: xp.Tensor, y: xp.Tensor, margin: float, reduction: str) -> xp.Tensor:
    cosine = nn.cosine_similarity(x1, x2)
    return _reduced(xp.where(y == 1, 1 - cosine, nn.relu(cosine - margin) * (y == -1)), reduction)


def _hinge(x: xp.Tensor, y: xp.Tensor, margin: float, reduction: str) -> xp.Tensor:
    return _reduced(xp.where(y != -1, x, 0) + xp.where(y != 1, nn.relu(margin - x), 0), reduction)


def _ranking(x1: xp.Tensor, x2: xp.Tensor, y: xp.Tensor, margin: float, reduction: str) -> Any:
    return _reduced(nn.relu(margin - cast(y, x1.dtype) * (x1 - x2)), reduction)


def _multilabel(x: xp.Tensor, y: xp.Tensor, weight: Any, reduction: str) -> xp.Tensor:
    each = nn.binary_cross_entropy_with_logits(x, cast(y, x.dtype), weight, reduction="none")
    return _reduced(each.mean(-1), reduction)


def _of_error(name: str, measure: Any) -> Any:
    """The operands broadcast."""

    def loss(x: xp.Tensor, y: xp.Tensor, reduction: str) -> xp.Tensor:
        return _reduced(measure(FUNCTIONS["sub"](x, y)), reduction)

    return _loss(name, loss, reduction="mean")


def _loss(name: str, function: Any, **defaults: Any) -> Any:
    return layer(name, function, LossBase, **defaults)


CLASSES = {
    cls.__name__: cls
    for cls in (
        _loss("BCELoss", _binary, weight=None, reduction=None),
        _loss("BCEWithLogitsLoss", _with_logits, reduction="mean", weight=None, pos_weight=None),
        _loss("CosineEmbeddingLoss", _cosine, margin=0.0, reduction="mean"),
        _loss(
            "CrossEntropyLoss",
            FUNCTIONS["cross_entropy"],
            weight=None,
            ignore_index=-100,
            reduction="mean",
            label_smoothing=0.0,
        ),
        _loss("DiceLoss", _dice, smooth=1e-5),
        _loss("FocalLoss", _focal, weight=None, gamma=2.0, reduction="mean"),
        _loss("HingeEmbeddingLoss", _hinge, margin=1.0, reduction="mean"),
        _loss("HuberLoss", nn.huber_loss, reduction="mean", delta=1.0),
        _loss("KLDivLoss", FUNCTIONS["kl_div"], reduction="mean"),
        _of_error("L1Loss", xp.abs),
        _of_error("MAELoss", xp.abs),
        _of_error("MSELoss", xp.square),
        _loss("MarginRankingLoss", _ranking, margin=0.0, reduction="mean"),
        _loss("MultiLabelSoftMarginLoss", _multilabel, weight=None, reduction="mean"),
        _loss("NLLLoss", FUNCTIONS["nll_loss"], weight=None, ignore_index=-100, reduction="mean"),
        _loss("RMSELoss", lambda x, y: xp.sqrt(xp.square(FUNCTIONS["sub"](x, y)).mean())),
        _loss("SmoothL1Loss", _smooth_l1, beta=1.0, reduction="none"),
        _loss(
            "SoftMarginLoss",
            lambda x, y, reduction: _reduced(-nn.logsigmoid(x * y), reduction),
            reduction="mean",
        ),
        _loss(
            "SoftmaxCrossEntropyWithLogits", _softmax_cross_entropy, sparse=False, reduction="none"
        ),
    )
}
