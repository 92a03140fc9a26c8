"""Metrics. Each reads its batches and keeps its totals in NumPy, as users' subclasses do."""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Self

import numpy as np

from opwire.array_api.arguments import at_least, require_choice
from opwire.wire.pieces import Array

__all__ = [
    "F1", "MAE", "MSE", "Accuracy", "ConfusionMatrix", "Fbeta", "Loss", "Metric", "Perplexity",
    "Precision", "Recall", "Top1CategoricalAccuracy", "Top5CategoricalAccuracy",
    "TopKCategoricalAccuracy", "get_metric_fn", "get_metrics", "rearrange_inputs",
]  # fmt: skip


def rearrange_inputs(func: Callable[..., Any]) -> Callable[..., Any]:
    """Have a metric's `update` take the inputs that `set_indexes` picked."""

    @wraps(func)
    def update(self: "Metric", *inputs: Any) -> Any:
        return func(self, *([inputs[n] for n in self.indexes] if self.indexes else inputs))

    return update


class Metric:
    """A subclass defines `clear`, `update(*batch)` and `eval`."""

    indexes: Sequence[int] | None = None

    def set_indexes(self, indexes: Sequence[int]) -> Self:
        self.indexes = indexes
        return self

    def _convert_data(self, data: Any) -> Array:
        return np.asarray(data)

    def __call__(self, *inputs: Any) -> Any:
        self.clear()
        self.update(*inputs)
        return self.eval()

    def clear(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define clear")

    def update(self, *inputs: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define update")

    def eval(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define eval")


class _Ratio(Metric):
    """The sum of one quantity over the batches, divided by the sum of another."""

    def __init__(self) -> None:
        self.clear()

    def _measure(self, *batch: Array) -> tuple[Any, Any]:
        raise NotImplementedError

    def clear(self) -> None:
        self._totals: Any = None

    @rearrange_inputs
    def update(self, *inputs: Any) -> None:
        part, whole = self._measure(*map(self._convert_data, inputs))
        before = self._totals or (0, 0)
        self._totals = before[0] + part, before[1] + whole

    def eval(self) -> Any:
        if self._totals is None:
            raise RuntimeError(f"{type(self).__name__} has seen no batch; call update first")
        return self._totals[0] / (self._totals[1] + sys.float_info.min)


def _classes(scores: Array, labels: Array) -> Array:
    """Class numbers, from those or from one-hot rows."""
    if labels.shape == scores.shape and (labels.sum(1) == 1).all():
        return np.asarray(labels.argmax(1))
    if labels.size * scores.shape[1] != scores.size:
        raise ValueError(f"the labels have shape {labels.shape}, and the scores {scores.shape}")
    return labels.reshape(scores.shape[:1] + scores.shape[2:])


def _hits(scores: Array, labels: Array) -> tuple[Array, Array, Array]:
    """For each class: how often it was rightly predicted, predicted, and the label."""
    guesses, truth = scores.argmax(1).ravel(), _classes(scores, labels).ravel().astype(int)
    right, guessed, actual = (
        np.bincount(x, minlength=scores.shape[1]) for x in (truth[guesses == truth], guesses, truth)
    )
    return right, guessed, actual


class _Labelled(_Ratio):
    def __init__(self, eval_type: str = "classification") -> None:
        super().__init__()
        require_choice("eval_type", eval_type, ("classification", "multilabel"))
        self._is_multilabel = eval_type == "multilabel"


class Accuracy(_Labelled):
    def _measure(self, *batch: Array) -> tuple[Any, Any]:
        scores, labels = batch
        if self._is_multilabel:
            right = (scores == labels).all(1)
        else:
            right = scores.argmax(1) == _classes(scores, labels)
        return right.sum(), right.size


class Precision(_Labelled):
    # Which of the scores and the labels it divides by.
    _basis = 0
    _samples: Array

    def _measure(self, *batch: Array) -> tuple[Any, Any]:
        if not self._is_multilabel:
            right, *counts = _hits(*batch)
            return right, counts[self._basis]
        right, counts = (batch[0] * batch[1]).sum(1), batch[self._basis].sum(1)
        self._samples = np.append(self._samples, right / (counts + sys.float_info.min))
        return 0, 1

    def clear(self) -> None:
        super().clear()
        self._samples = np.empty(0)

    def eval(self, average: bool = False) -> Any:
        each = super().eval() + self._samples if self._is_multilabel else super().eval()
        return each.mean() if average else each


class Recall(Precision):
    _basis = 1


class Fbeta(Precision):
    def __init__(self, beta: float) -> None:
        super().__init__()
        self.beta = beta

    def _measure(self, *batch: Array) -> tuple[Any, Any]:
        right, guessed, actual = _hits(*batch)
        return (1 + self.beta**2) * right, self.beta**2 * actual + guessed


class F1(Fbeta):
    def __init__(self) -> None:
        super().__init__(1.0)


class TopKCategoricalAccuracy(_Ratio):
    def __init__(self, k: int) -> None:
        super().__init__()
        self.k = at_least(1, "k", k)

    def _measure(self, *batch: Array) -> tuple[Any, Any]:
        scores, labels = batch
        best = np.argsort(-scores, axis=1)[:, : self.k]
        return (best == _classes(scores, labels)[:, None]).sum(), len(best)


class Top1CategoricalAccuracy(TopKCategoricalAccuracy):
    def __init__(self) -> None:
        super().__init__(1)


class Top5CategoricalAccuracy(TopKCategoricalAccuracy):
    def __init__(self) -> None:
        super().__init__(5)


class Loss(_Ratio):
    def _measure(self, *batch: Array) -> tuple[Any, Any]:
        (loss,) = batch
        return float(loss.mean()), 1


class MAE(_Ratio):
    _power = 1

    def _measure(self, *batch: Array) -> tuple[Any, Any]:
        values, targets = batch
        errors = np.abs(targets.reshape(values.shape) - values) ** self._power
        return float(errors.sum()), len(targets)


class MSE(MAE):
    _power = 2


class Perplexity(_Ratio):
    def __init__(self, ignore_label: int | None = None) -> None:
        super().__init__()
        self.ignore_label = ignore_label

    def _measure(self, *batch: Array) -> tuple[Any, Any]:
        rows, labels = batch[0].reshape(-1, batch[0].shape[-1]), batch[1].ravel().astype(int)
        kept = np.flatnonzero(labels != self.ignore_label)
        return -np.log(np.maximum(rows[kept, labels[kept]], 1e-10)).sum(), len(kept)

    def eval(self) -> Any:
        return np.exp(super().eval())


class ConfusionMatrix(Metric):
    def __init__(
        self, num_classes: int, normalize: str = "no_norm", threshold: float = 0.5
    ) -> None:
        require_choice("normalize", normalize, ("no_norm", "target", "prediction", "all"))
        self.num_classes, self.normalize, self.threshold = num_classes, normalize, threshold
        self.clear()

    def clear(self) -> None:
        self.confusion_matrix = np.zeros((self.num_classes, self.num_classes))

    @rearrange_inputs
    def update(self, *inputs: Any) -> None:
        guesses, labels = map(self._convert_data, inputs)
        if guesses.ndim > labels.ndim:
            guesses = guesses.argmax(1)
        elif guesses.dtype.kind == "f":
            guesses = guesses >= self.threshold
        np.add.at(self.confusion_matrix, (labels.astype(int), guesses.astype(int)), 1)

    def eval(self) -> Any:
        counts = self.confusion_matrix
        if self.normalize == "no_norm":
            return counts
        axis = {"target": 1, "prediction": 0, "all": None}[self.normalize]
        return counts / np.maximum(counts.sum(axis, keepdims=True), 1)


_BY_NAME: dict[str, Any] = {
    "accuracy": Accuracy, "acc": Accuracy, "precision": Precision, "recall": Recall, "F1": F1,
    "topk": TopKCategoricalAccuracy, "top_1_accuracy": Top1CategoricalAccuracy, "mae": MAE,
    "top_5_accuracy": Top5CategoricalAccuracy, "mse": MSE, "loss": Loss, "perplexity": Perplexity,
    "confusion_matrix": ConfusionMatrix,
}  # fmt: skip


def get_metric_fn(name: str, *args: Any, **kwargs: Any) -> Any:
    require_choice("the metric", name, list(_BY_NAME))
    return _BY_NAME[name](*args, **kwargs)


def get_metrics(metrics: Any) -> dict[str, Metric]:
    """From a dict of metrics, or a set of their names."""
    if isinstance(metrics, dict):
        return metrics
    return {name: get_metric_fn(name) for name in metrics or ()}
