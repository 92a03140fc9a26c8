"""MindSpore's import paths. It offers each name from several modules, and opwire defines it once.

Importing a path in `PATHS` gives a module that looks its names up in the modules listed for it.
A real file of the same name comes first, and then has to be a package if paths lie below it.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

ROOT = "opwire.mindspore"

# The modules that hold the names ("" is the package itself), and the paths that offer them.
_OFFERED = {
    ("",): """
        _c_expression common common.api common.tensor common.parameter common.seed
        common.sparse_tensor
    """,
    ("context",): "dataset.context",
    ("dtype",): "common.dtype",
    ("initializers",): "common.initializer",
    ("ops",): """
        ops.functional ops.function ops.operations ops.composite ops.composite.base
        ops.composite.clip_ops ops.auto_generate
        ops.operations.array_ops ops.operations.comm_ops ops.operations.math_ops
        ops.operations.nn_ops ops.operations._inner_ops ops.function.array_func
        ops.function.math_func ops.function.nn_func
    """,
    ("nn",): """
        nn.cell nn.dynamic_lr nn.learning_rate_schedule nn.layer nn.layer.activation
        nn.layer.basic nn.layer.container nn.layer.conv nn.layer.embedding nn.layer.normalization
        nn.layer.pooling nn.loss nn.loss.loss nn.metrics nn.metrics.metric nn.optim nn.optim.adam
        nn.optim.lamb nn.optim.momentum nn.optim.optimizer nn.optim.rmsprop nn.optim.sgd nn.wrap
        nn.wrap.cell_wrapper nn.wrap.grad_reducer nn.wrap.loss_scale
    """,
    ("train", ""): """
        train.callback train.callback._callback train.loss_scale_manager train.metrics train.model
        train.serialization
    """,
    ("amp",): "train.amp",
    ("boost",): "boost.grad_accumulation",
    ("communication",): "communication.management communication._comm_helper",
    ("internals",): """
        hal log ops._primitive_cache parallel._auto_parallel_context parallel._utils runtime
    """,
    ("unavailable",): """
        dataset.text dataset.text.transforms mindrecord parallel profiler profiler.profiling
    """,
    ("train", "unavailable"): """
        train.dataset_helper train.summary train.summary.summary_record train.train_thor
    """,
    ("dataset",): """
        dataset.engine dataset.engine.datasets dataset.engine.datasets_vision
        dataset.engine.samplers
    """,
    ("dataset.columns",): """
        dataset.transforms dataset.transforms.c_transforms dataset.transforms.py_transforms
        dataset.transforms.transforms
    """,
    ("dataset.images", "dataset.augmenting"): """
        dataset.vision dataset.vision.c_transforms dataset.vision.transforms dataset.vision.utils
    """,
    (
        "dataset.pillow_first",
        "dataset.images",
        "dataset.augmenting",
    ): "dataset.vision.py_transforms",
    ("mint.layers",): "mint.nn",
    ("mint.functional",): "mint.nn.functional",
}
# Modules that load on first use, and the names that the package itself offers from them.
_LAZY = {
    "amp": "build_train_network DynamicLossScaleManager FixedLossScaleManager LossScaleManager",
    "nn": "",
    "train": """
        Callback CheckpointConfig DatasetHelper EarlyStopping History LambdaCallback
        LearningRateScheduler LossMonitor Model ModelCheckpoint ReduceLROnPlateau RunContext
        TimeMonitor connect_network_with_dataset load_checkpoint load_param_into_net save_checkpoint
    """,
    "boost": "",
    "communication": "",
    "context": """
        ParallelMode get_auto_parallel_context reset_auto_parallel_context
        set_auto_parallel_context set_device set_ps_context
    """,
    "dataset": "",
    "experimental": "",
    "dtype": "Type bool float int",
    "internals": "_no_grad from_numpy is_tensor manual_seed mutable no_grad set_deterministic",
    "mint": "",
    "numpy": "",
    "ops": "constexpr",
    "unavailable": """
        Layout Profiler RowTensor SummaryCollector SummaryRecord build_searched_strategy export
        load load_distributed_checkpoint load_mindir merge_sliced_parameter set_algo_parameters
    """,
}
_HOMES = {name: module for module, names in _LAZY.items() for name in names.split()}
PATHS = {path: sources for sources, paths in _OFFERED.items() for path in paths.split()}


def module_at(path: str) -> ModuleType:
    return importlib.import_module(f"{ROOT}.{path}".rstrip("."))


def missing(path: str, name: str) -> AttributeError:
    place = f"mindspore.{path}".rstrip(".")
    return AttributeError(f"opwire's {place} has no {name!r}; see docs/mindspore.md")


def below(path: str, name: str) -> Any:
    """For a package's `__getattr__`: what lies below `path`, imported on first use."""
    if not path and name in _HOMES:
        return getattr(module_at(_HOMES[name]), name)
    if f"{path}.{name}".lstrip(".") not in PATHS and (path or name not in _LAZY):
        raise missing(path, name)
    return module_at(f"{path}.{name}".lstrip("."))


class _View(ModuleType):
    def __getattr__(self, name: str) -> Any:
        path = self.__name__.removeprefix(f"{ROOT}.")
        if name == "__all__":
            return [x for x in dir(self) if not x.startswith("_")]
        if not name.startswith("__") and f"{path}.{name}" not in PATHS:
            for source in map(module_at, PATHS[path]):
                if hasattr(source, name):
                    return getattr(source, name)
        return below(path, name)

    def __dir__(self) -> list[str]:
        sources = map(module_at, PATHS[self.__name__.removeprefix(f"{ROOT}.")])
        return [name for source in sources for name in dir(source)]


class _Views(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        known = name.startswith(f"{ROOT}.") and name.removeprefix(f"{ROOT}.") in PATHS
        return ModuleSpec(name, self, is_package=True) if known else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _View(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """Nothing is looked up until it is used."""


sys.meta_path.append(_Views())
