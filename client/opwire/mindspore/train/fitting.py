"""`Model`: the loops that train and evaluate a network."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from opwire.array_api.arguments import at_least
from opwire.mindspore import amp, nn, release
from opwire.mindspore.train.callbacks import (
    Callback,
    RunContext,
    _CallbackManager,
    _InternalCallbackParam,
)

__all__ = ["DatasetHelper", "Model", "connect_network_with_dataset"]


class DatasetHelper:
    """Each pass over it is one epoch of batches. With a `sink_size`, an epoch has that many."""

    def __init__(
        self, dataset: Any, dataset_sink_mode: bool = True, sink_size: int = -1, epoch_num: int = 1
    ) -> None:
        self._dataset, self._is_cut = dataset, dataset_sink_mode and sink_size > 0
        self._size: int = sink_size if self._is_cut else dataset.get_dataset_size()
        if not dataset.get_dataset_size():
            raise ValueError("the dataset has no batches")
        self._batches = dataset.create_tuple_iterator(num_epochs=-1)
        self._stream = self._endless()

    def _endless(self) -> Iterator[Any]:
        while True:
            yield from self._batches

    def __iter__(self) -> Iterator[Any]:
        return islice(self._stream, self._size) if self._is_cut else iter(self._batches)

    def sink_size(self) -> int:
        return self._size


def connect_network_with_dataset(network: nn.Cell, dataset_helper: DatasetHelper) -> nn.Cell:
    return network


class Model:
    def __init__(
        self,
        network: nn.Cell,
        loss_fn: Any = None,
        optimizer: Any = None,
        metrics: Any = None,
        eval_network: nn.Cell | None = None,
        eval_indexes: list[int] | None = None,
        amp_level: str = "O0",
        boost_level: str = "O0",
        **kwargs: Any,
    ) -> None:
        self._network, self._loss_fn, self._optimizer = network, loss_fn, optimizer
        self.predict_network, self._metric_fns = network, nn.get_metrics(metrics)
        self._loss_scale_manager = kwargs.get("loss_scale_manager")
        if unknown := kwargs.keys() - {"loss_scale_manager", "keep_batchnorm_fp32"}:
            raise TypeError(f"Model got the unexpected keywords {sorted(unknown)}")
        if optimizer is not None:
            self.train_network = amp.build_train_network(
                network, optimizer, loss_fn, amp_level, boost_level, **kwargs
            )
        elif self._loss_scale_manager is not None:
            raise ValueError("Model: a loss_scale_manager needs an optimizer")
        else:
            self.train_network = network if loss_fn is None else nn.WithLossCell(network, loss_fn)
        if eval_network is None and self._metric_fns:
            if loss_fn is None:
                raise ValueError("Model: metrics need a loss_fn or an eval_network")
            eval_network, eval_indexes = nn.WithEvalCell(network, loss_fn), [0, 1, 2]
        self.eval_network, self._eval_indexes = eval_network, eval_indexes

    def build(self, *_args: Any, **_options: Any) -> None:
        """In graph mode, the first step compiles."""

    def train(
        self,
        epoch: int,
        train_dataset: Any,
        callbacks: Any = None,
        dataset_sink_mode: bool | None = None,
        sink_size: int = -1,
        initial_epoch: int = 0,
    ) -> None:
        if dataset_sink_mode is None:
            difference = "Model.train follows sink_size by default in 1.8, and not in 2"
            dataset_sink_mode = sink_size > 0 and release.choose(difference, True, False)
        sinking = dataset_sink_mode, False, sink_size
        self.fit(epoch, train_dataset, None, 1, callbacks, *sinking, initial_epoch)

    def fit(
        self,
        epoch: int,
        train_dataset: Any,
        valid_dataset: Any = None,
        valid_frequency: int | list[int] = 1,
        callbacks: Any = None,
        dataset_sink_mode: bool = False,
        valid_dataset_sink_mode: bool = False,
        sink_size: int = -1,
        initial_epoch: int = 0,
    ) -> None:
        """Train, and evaluate after every so many epochs, or after those in a list."""
        epochs = range(initial_epoch + 1, at_least(initial_epoch + 1, "epoch", epoch) + 1)
        if isinstance(valid_frequency, int):
            valid_frequency = [n for n in epochs if n % valid_frequency == 0]
        if valid_dataset is not None:
            self._require_metrics()
        batches = DatasetHelper(train_dataset, dataset_sink_mode, sink_size)
        with _CallbackManager(callbacks) as listeners:
            run = self._new_run("train", batches, listeners, train_dataset=train_dataset)
            run.update(epoch_num=len(epochs), cur_epoch_num=initial_epoch)
            listeners.on_train_begin(context := RunContext(run))
            for run.cur_epoch_num in epochs:
                listeners.on_train_epoch_begin(context)
                self._train_epoch(batches, listeners, context)
                if valid_dataset is not None and run.cur_epoch_num in valid_frequency:
                    # Only callbacks that name evaluation hear of it, not those with `step_end`.
                    named = [x for x in listeners if _names_evaluation(x)]
                    run.metrics, loss = self._evaluate(valid_dataset, _CallbackManager(named), run)
                    run.eval_results = {**run.metrics, "eval_loss": loss}
                listeners.on_train_epoch_end(context)
                run.pop("metrics", None)
                run.pop("eval_results", None)
                if context.get_stop_requested():
                    break
            listeners.on_train_end(context)

    def _train_epoch(self, batches: DatasetHelper, listeners: Any, context: RunContext) -> None:
        run, network, manager = (
            context.original_args(),
            self.train_network,
            self._loss_scale_manager,
        )
        network.set_train()
        for run.train_dataset_element in batches:
            run.cur_step_num += 1
            listeners.on_train_step_begin(context)
            if not (network.training and self._network.training):  # a callback has evaluated it
                network.set_train()
            run.net_outputs = network(*run.train_dataset_element)
            if manager and manager.get_drop_overflow_update():
                manager.update_loss_scale(bool(run.net_outputs[1]))
            listeners.on_train_step_end(context)
            if context.get_stop_requested():
                return

    def _new_run(self, mode: str, batches: DatasetHelper, listeners: Any, **more: Any) -> Any:
        return _InternalCallbackParam(
            more,
            mode=mode,
            network=self._network,
            train_network=self.train_network,
            eval_network=self.eval_network,
            loss_fn=self._loss_fn,
            optimizer=self._optimizer,
            batch_num=batches.sink_size(),
            cur_step_num=0,
            list_callback=list(listeners),
            dataset_sink_mode=False,
            parallel_mode="stand_alone",
            device_number=1,
        )

    def _require_metrics(self) -> None:
        if not self._metric_fns:
            raise ValueError("this Model has no metrics, so it cannot be evaluated")

    def eval(
        self, valid_dataset: Any, callbacks: Any = None, dataset_sink_mode: bool = False
    ) -> dict[str, Any]:
        self._require_metrics()
        with _CallbackManager(callbacks) as listeners:
            return self._evaluate(valid_dataset, listeners, None)[0]

    def _evaluate(self, dataset: Any, listeners: Any, training: Any) -> tuple[dict[str, Any], Any]:
        """The metrics and, in the course of training, the mean loss."""
        assert self.eval_network is not None
        batches, loss, indexes = DatasetHelper(dataset), nn.Loss(), self._eval_indexes
        run = self._new_run("eval", batches, listeners, valid_dataset=dataset)
        if training:
            run.cur_epoch_num = training.cur_epoch_num
        metrics = [*self._metric_fns.values(), *([loss] if training and indexes else [])]
        for metric in metrics:
            metric.clear()
        self.eval_network.set_train(False)
        listeners.on_eval_begin(context := RunContext(run))
        listeners.on_eval_epoch_begin(context)
        for run.eval_dataset_element in batches:
            run.cur_step_num += 1
            listeners.on_eval_step_begin(context)
            outputs = run.net_outputs = self.eval_network(*run.eval_dataset_element)
            listeners.on_eval_step_end(context)
            outputs = outputs if isinstance(outputs, tuple | list) else (outputs,)
            for metric in metrics:
                places = indexes and (indexes[:1] if isinstance(metric, nn.Loss) else indexes[1:])
                metric.update(*([outputs[n] for n in places] if places else outputs))
            if context.get_stop_requested():
                break
        listeners.on_eval_epoch_end(context)
        run.metrics = {name: metric.eval() for name, metric in self._metric_fns.items()}
        listeners.on_eval_end(context)
        return run.metrics, loss.eval() if training and indexes else None

    def predict(self, *predict_data: Any) -> Any:
        return self._network.set_train(False)(*predict_data)


def _names_evaluation(callback: Callback) -> bool:
    names = {name for kind in type(callback).__mro__ if kind is not Callback for name in vars(kind)}
    return any(name.startswith("on_eval_") for name in (*names, *vars(callback)))
