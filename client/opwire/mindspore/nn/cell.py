"""`Cell`: a network's parameters and children, their names, and what happens around a call."""

import threading
from collections import ChainMap, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

from opwire.array_api import recording
from opwire.mindspore import ops
from opwire.mindspore.compiling import Jitted, SideEffectError
from opwire.mindspore.composites import forget_runs, run_for_gradient
from opwire.mindspore.context import GRAPH_MODE, get_context
from opwire.mindspore.dtype import Type, bfloat16, float16, float32
from opwire.mindspore.nn.hooks import HookHandle, Hooks, cast_floats, run_with_bprop
from opwire.mindspore.parameters import UNNAMED, Parameter, ParameterTuple, load_all
from opwire.mindspore.tensors import Tensor
from opwire.transforms.compiling.program import can_replay
from opwire.transforms.compiling.walk import Declared

_ABSENT = object()
_COMPARED = (bool, int, float, str, tuple, type(None))


class _Thread(threading.local):
    is_inside_cell = False


_thread = _Thread()


def _same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new) or type(new) not in _COMPARED:
        return old is new
    return len(old) == len(new) and all(map(_same, old, new)) if type(new) is tuple else old == new


class Cell(Declared):
    """The base of layers and networks. A subclass computes in `construct`."""

    _guarded_values: ClassVar[tuple[str, ...]] = ("_edits", "training")
    _guarded_children = "_cells"
    _guarded_methods = ("construct", "bprop")

    _cells: dict[str, Any]
    _params: dict[str, Any]
    training = requires_grad = False
    phase = "train"
    # Counts the changes that compiled programs depend on and cannot find by themselves.
    _edits = 0
    # Whether opwire's own code reads its attributes. That of the user is found by `compile`.
    _is_builtin = False
    # Whether a call is only `construct`.
    _is_plain = True
    _float_type: Type | None = None
    _output_type: Type | None = None
    _hooks: Hooks | None = None
    # MindSpore's layers keep their operators as attributes, which users' subclasses call.
    _operators: ClassVar[dict[str, Callable[[Any], Any]]] = {"cast": lambda _: ops.Cast()}
    _names_checked = _updates_weights = False

    def __init__(self, auto_prefix: bool = True, flags: Mapping[str, Any] | None = None) -> None:
        vars(self).update(flags or {}, _cells={}, _params={}, _auto_prefix=auto_prefix)
        vars(self)["_made_in"] = id(recording.thread.recorder)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._is_builtin |= cls.__module__.startswith("opwire.")
        tables = (vars(base).get("_operators", {}) for base in cls.__mro__)
        cls._operators = dict(ChainMap(*tables))
        cls._is_plain = not hasattr(cls, "bprop")

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define construct")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.is_inside_cell:
            return (self.construct if self._is_plain else self._run)(*args, **kwargs)
        if not self._names_checked:
            self.check_names_and_refresh_name()
            vars(self)["_names_checked"] = True
        _thread.is_inside_cell = True
        try:
            if get_context("mode") == GRAPH_MODE and can_replay():
                return _GRAPH.call_on(self, *args, **kwargs)
            return self._run(*args, **kwargs)
        finally:
            _thread.is_inside_cell = False
            forget_runs(but=self)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        expects_gradient = self.requires_grad and self.training and not recording.thread.transforms
        if expects_gradient and not any(x._updates_weights for _, x in self.cells_and_names()):
            return run_for_gradient(self, self._run_hooked, args, kwargs)
        return self._run_hooked(*args, **kwargs)

    def _run_hooked(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._float_type:
            args, kwargs = cast_floats((args, kwargs), self._float_type)
        if self._hooks:
            output = self._hooks.run(self, self._construct_with_bprop, args, kwargs)
        else:
            output = self._construct_with_bprop(*args, **kwargs)
        return cast_floats(output, self._output_type) if self._output_type else output

    def _construct_with_bprop(self, /, *args: Any, **kwargs: Any) -> Any:
        if recording.thread.transforms and hasattr(type(self), "bprop"):
            return run_with_bprop(self, args, kwargs)
        return self.construct(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        state = self.__dict__
        if "_params" in state:
            if name in state["_params"]:
                return state["_params"][name]
            if name in state["_cells"]:
                return state["_cells"][name]
        if name in self._operators:
            return self._operators[name](self)
        hint = "" if "_params" in state else "; call super().__init__() first"
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{hint}")

    def __setattr__(self, name: str, value: Any) -> None:
        state = vars(self)
        params, cells = state.get("_params", {}), state.get("_cells", {})
        old = params.get(name, cells.get(name, state.get(name, _ABSENT)))
        if _same(old, value) and not isinstance(value, Cell):
            return
        if isinstance(old, Parameter) and not isinstance(value, Parameter | Cell | None):
            old.set_data(value)
            return
        if isinstance(value, Cell):
            if self._auto_prefix:
                value.update_parameters_name(f"{name}.")
            self.insert_child_to_cell(name, value)
        elif isinstance(value, Parameter):
            self.insert_param_to_cell(name, value)
        else:
            self._edit(matters=self._is_builtin or name in params or name in cells)
            params.pop(name, None)
            cells.pop(name, None)
            if isinstance(value, ParameterTuple):
                self._adopt(value)
            object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        self._edit()
        if self._params.pop(name, self._cells.pop(name, _ABSENT)) is _ABSENT:
            object.__delattr__(self, name)

    def _edit(self, matters: bool = True, **state: Any) -> None:
        recorder = recording.thread.recorder
        if recorder is not None and vars(self).get("_made_in", id(recorder)) != id(recorder):
            raise SideEffectError
        vars(self).update(state, _edits=self._edits + matters)

    def _adopt(self, parameters: ParameterTuple) -> None:
        for parameter in parameters:
            if parameter.name == UNNAMED:
                parameter.name = f"{UNNAMED}${len(self._params)}"
            key = parameter.name
            while self._params.setdefault(key, parameter) is not parameter:
                key += "$"

    def insert_param_to_cell(
        self, param_name: str, param: Parameter | None, check_name_contain_dot: bool = True
    ) -> None:
        if not isinstance(param, Parameter | None):
            raise TypeError(f"{param_name} is a {type(param).__name__}; expected a Parameter")
        self._edit()
        if param is not None and param.name == UNNAMED:
            param.name = param_name
        vars(self).pop(param_name, None)
        self._cells.pop(param_name, None)
        self._params[param_name] = param

    def insert_child_to_cell(self, child_name: str, child_cell: "Cell | None") -> None:
        if not isinstance(child_cell, Cell | None):
            raise TypeError(f"{child_name} is a {type(child_cell).__name__}; expected a Cell")
        self._edit()
        vars(self).pop(child_name, None)
        self._params.pop(child_name, None)
        self._cells[child_name] = child_cell

    def name_cells(self) -> "OrderedDict[str, Cell]":
        firsts = {id(x): name for name, x in reversed(self._cells.items()) if x is not None}
        return OrderedDict(
            pair for pair in self._cells.items() if firsts.get(id(pair[1])) == pair[0]
        )

    def cells(self) -> Iterable["Cell"]:
        return self.name_cells().values()

    def cells_and_names(
        self, cells: set["Cell"] | None = None, name_prefix: str = ""
    ) -> Iterator[tuple[str, "Cell"]]:
        seen = set() if cells is None else cells
        if self not in seen:
            seen.add(self)
            yield name_prefix, self
            for name, child in list(self._cells.items()):
                if child is not None:
                    yield from child.cells_and_names(seen, _joined(name_prefix, name))

    def parameters_and_names(
        self, name_prefix: str = "", expand: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        seen = {id(None)}
        for path, cell in (
            self.cells_and_names(None, name_prefix) if expand else [(name_prefix, self)]
        ):
            for name, parameter in list(cell._params.items()):
                if id(parameter) not in seen:
                    seen.add(id(parameter))
                    yield _joined(path, name), parameter

    def get_parameters(self, expand: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.parameters_and_names(expand=expand))

    def trainable_params(self, recurse: bool = True) -> list[Parameter]:
        return [x for x in self.get_parameters(recurse) if x.requires_grad]

    def untrainable_params(self, recurse: bool = True) -> list[Parameter]:
        return [x for x in self.get_parameters(recurse) if not x.requires_grad]

    def parameters_dict(self, recurse: bool = True) -> "OrderedDict[str, Parameter]":
        return OrderedDict((x.name, x) for x in self.get_parameters(recurse))

    def state_dict(self) -> "OrderedDict[str, Parameter]":
        return OrderedDict(self.parameters_and_names())

    def load_state_dict(
        self, state_dict: Mapping[str, Tensor], strict: bool = True
    ) -> tuple[list[str], list[str]]:
        """Returns the names that were missing, and those that were not expected."""
        own = self.state_dict()
        missing = [name for name in own if name not in state_dict]
        unexpected = [name for name in state_dict if name not in own]
        if strict and (missing or unexpected):
            raise RuntimeError(f"load_state_dict: {missing} are missing, {unexpected} unexpected")
        load_all([(name, own[name], x) for name, x in state_dict.items() if name in own])
        return missing, unexpected

    def update_parameters_name(self, prefix: str = "", recurse: bool = True) -> None:
        for name, parameter in self.parameters_and_names(expand=recurse):
            parameter.name = prefix + name

    def check_names_and_refresh_name(self) -> None:
        """If two parameters share a name, name all of them by their paths."""
        if len(self.parameters_dict()) < len(self.state_dict()):
            self.update_parameters_name()

    def apply(self, fn: Callable[["Cell"], object]) -> Self:
        for child in self.cells():
            child.apply(fn)
        fn(self)
        return self

    def add_flags(self, **flags: Any) -> Self:
        if not all(_same(getattr(self, name, _ABSENT), x) for name, x in flags.items()):
            self._edit(False, **flags)
        for name, float_type in {"fp16": float16, "bf16": bfloat16, "fp32": float32}.items():
            if flags.get(name) and self._float_type != float_type:
                self._edit(_float_type=float_type, _is_plain=False)
        return self

    def add_flags_recursive(self, **flags: Any) -> Self:
        for _, cell in self.cells_and_names():
            cell.add_flags(**flags)
        return self

    def set_train(self, mode: bool = True) -> Self:
        vars(self)["phase"] = "train" if mode else "predict"
        return self.add_flags_recursive(training=mode)

    def set_grad(self, requires_grad: bool = True) -> Self:
        """Say that a `GradOperation` follows each call, and may use what the call computed."""
        if requires_grad != self.requires_grad:
            self._edit(requires_grad=requires_grad, _is_plain=False)
        return self

    def to_float(self, dst_type: Type) -> Self:
        """Cast the floating inputs of this cell and those in it. Parameters keep their dtype."""
        if dst_type not in (float16, bfloat16, float32):
            raise ValueError(f"to_float got {dst_type}; expected float16, bfloat16 or float32")
        return self.add_flags_recursive(
            fp16=dst_type == float16, bf16=dst_type == bfloat16, fp32=dst_type == float32
        )

    def cast_outputs(self, float_type: Type) -> Self:
        self._edit(_output_type=float_type, _is_plain=False)
        return self

    def _add_hook(self, kind: str, hook: Callable[..., Any]) -> HookHandle:
        hooks = Hooks() if self._hooks is None else self._hooks
        self._edit(_hooks=hooks, _is_plain=False)
        return hooks.add(kind, hook, self._edit)

    def register_forward_pre_hook(self, hook_fn: Any, with_kwargs: bool = False) -> HookHandle:
        return self._add_hook("before_with_kwargs" if with_kwargs else "before", hook_fn)

    def register_forward_hook(self, hook_fn: Any, with_kwargs: bool = False) -> HookHandle:
        return self._add_hook("after_with_kwargs" if with_kwargs else "after", hook_fn)

    def register_backward_pre_hook(self, hook_fn: Any) -> HookHandle:
        return self._add_hook("before_backward", hook_fn)

    def register_backward_hook(self, hook_fn: Any) -> HookHandle:
        return self._add_hook("after_backward", hook_fn)

    def _hint(self, *_args: Any, **_options: Any) -> Self:
        """These tune MindSpore's compiler, memory use or placement, and change no value."""
        return self

    recompute = shard = set_inputs = set_jit_config = set_comm_fusion = set_broadcast_flag = _hint
    set_auto_parallel = update_cell_prefix = compile = _hint

    def compile_and_run(self, *args: Any, **kwargs: Any) -> Any:
        return _GRAPH.call_on(self, *args, **kwargs)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """State that is not trained. If it is `persistent`, checkpoints hold it."""
        saved = persistent and tensor is not None
        setattr(self, name, Parameter(tensor, name, requires_grad=False) if saved else tensor)

    def init_parameters_data(self, auto_parallel_mode: bool = False) -> dict[Parameter, Parameter]:
        return {x: x for x in self.get_parameters()}

    @property
    def cls_name(self) -> str:
        return type(self).__name__

    def extend_repr(self) -> str:
        return ""

    def __repr__(self) -> str:
        lines = [f"({name}): {child!r}" for name, child in self._cells.items()]
        if not lines:
            return f"{self.cls_name}({self.extend_repr()})"
        body = "\n".join([*self.extend_repr().splitlines(), *lines]).replace("\n", "\n  ")
        return f"{self.cls_name}(\n  {body}\n)"


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


_GRAPH = Jitted(Cell._run)
