"""Which of Dynamo's graphs may be recorded: those whose every call is known to be replayed whole.

A graph can hold any Python callable, and a replay repeats only what reached the device. So a call
that is not listed here leaves its graph uncompiled.
"""

from types import BuiltinFunctionType
from typing import Any

import torch
from torch._functorch import predispatch as _mapping
from torch.nn import attention

from opwire.torch.compiling.regions import applied
from opwire.torch.custom_operators import IN_GRAPHS

_C: Any = torch._C
# Python's arithmetic, and the modules whose functions only combine ATen's operators.
_MODULES = frozenset(
    """
    _operator math einops.einops torch.functional torch.nn.functional torch.nn.init
    torch._jit_internal
    """.split()  # noqa: SIM905
)
# The modules of PyTorch's generated bindings, whose functions have the names of ATen's operators.
_BINDINGS = ("torch", "torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special")
_FUNCTIONS = (
    *(abs, bool, divmod, float, int, len, max, min, pow, round, slice),
    *(torch.sym_float, torch.sym_int, torch.sym_ite, torch.sym_max, torch.sym_min),
    *(torch.sym_not, torch.sym_sqrt, torch.sym_sum, torch._check),
    *(torch._assert, torch._check_is_size, torch._check_with),
    *(torch.Size, torch.as_tensor, torch.asarray, torch.tensor, torch.numel),
    # A recording checks that these leave the modes as they were.
    _C._set_grad_enabled,
    torch.amp.autocast_mode._enter_autocast,
    torch.amp.autocast_mode._exit_autocast,
    # `sdpa_kernel`, whose block Dynamo closes in the graph that opens it.
    *(attention._backend_from_string, attention._sdpa_kernel),
    _C._autograd._get_data_attr,
    _C._log_api_usage_once,
    # `vmap`, which ends in ordinary operators. The other transforms refuse hooks on saved tensors.
    *(_mapping._vmap_increment_nesting, _mapping._vmap_decrement_nesting),
    *(_mapping._add_batch_dim, _mapping._remove_batch_dim, _mapping.lazy_load_decompositions),
    applied,
)
# The methods and attributes of tensors that are not named after an operator.
_MEMBERS = frozenset(
    """
    H T bfloat16 bool byte cdouble cfloat char cuda data double float half int long mH mT ndim
    ndimension nelement new new_tensor npu shape short type
    """.split()  # noqa: SIM905
)
# ATen's operators that see where a tensor lies in its storage, or act outside the device.
_REFUSED = frozenset(
    """
    _backward _print _version backward from_file is_set_to manual_seed record_stream resize_
    resize_as_ retain_grad set set_ set_data storage_offset
    """.split()  # noqa: SIM905
)
# For those that take an offset from the start of the storage, how many arguments come before it.
_BEFORE_OFFSET = {"as_strided": 3, "as_strided_": 3, "as_strided_copy": 3, "as_strided_scatter": 4}


def unknown_calls(module: Any) -> list[str]:
    """The names of the calls, in the graph and in those that it calls, that forbid recording."""
    graphs = [x for x in module.modules() if isinstance(x, torch.fx.GraphModule)]
    nodes = [node for x in graphs for node in x.graph.nodes if not _is_known(x, node)]
    return sorted({str(getattr(node.target, "__name__", node.target)) for node in nodes})


def _is_known(owner: Any, node: Any) -> bool:
    target = node.target
    match node.op:
        case "placeholder" | "output":
            return True
        case "get_attr":  # a tensor here would be captured with nothing to guard it
            return isinstance(getattr(owner, target, None), torch.fx.GraphModule)
        case "call_method":
            return _is_member(target, node)
        case "call_function" if target is getattr:
            is_tensor = torch.is_tensor(node.args[0].meta.get("example_value"))
            return not is_tensor or _is_member(node.args[1], node)
        case "call_function":
            return _is_function(target, node)
    return False


def _is_member(name: str, node: Any) -> bool:
    if name.startswith("__"):  # an operator of Python's, such as __rsub__
        return name.endswith("__") and hasattr(torch.Tensor, name) and "dlpack" not in name
    return name in _MEMBERS or name in IN_GRAPHS or _is_operator(name, node)


def _is_function(function: Any, node: Any) -> bool:
    if isinstance(function, torch._ops.OpOverload):
        function = function.overloadpacket
    if isinstance(function, torch._ops.OpOverloadPacket):
        namespace, _, name = function._qualified_op_name.partition("::")
        if namespace in ("npu", "atb"):
            return name in IN_GRAPHS
        return namespace == "aten" and _is_operator(name, node)
    if any(function is x for x in _FUNCTIONS):
        return True
    if isinstance(function, _numpy_wrappers()):
        return True
    name = getattr(function, "__name__", "")
    if function is IN_GRAPHS.get(name):
        return True
    if function is getattr(torch.Tensor, name, None):
        return _is_member(name, node)
    if isinstance(function, BuiltinFunctionType):
        if function.__module__ in _BINDINGS:
            return _is_operator(name, node)
        return function.__module__ in _MODULES
    # Not its `__module__`, which a wrapper may have copied.
    home = getattr(function, "__globals__", {}).get("__name__", "")
    if home.startswith("opwire.torch.") and hasattr(function, "__wrapped__"):
        return _is_function(function.__wrapped__, node)
    return home in _MODULES


def _numpy_wrappers() -> tuple[type, ...]:
    """Dynamo's stand-ins for NumPy, as in `np.sqrt(width)`, which are operators on the CPU."""
    utils: Any = torch._dynamo.utils
    return utils.numpy_to_tensor_wrapper, utils.numpy_method_wrapper, utils.numpy_operator_wrapper


def _is_operator(name: str, node: Any) -> bool:
    if name in _BEFORE_OFFSET:
        return len(node.args) <= _BEFORE_OFFSET[name] and "storage_offset" not in node.kwargs
    return name not in _REFUSED and hasattr(torch.ops.aten, name)
