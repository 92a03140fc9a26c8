"""PyTorch and ONNX Runtime, in this process."""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import helper, numpy_helper

PYTORCH = "PyTorch"
ONNX_RUNTIME = "ONNX Runtime"


def eager(function: Callable[..., Any], *arrays: Any) -> Callable[[], Any]:
    operands = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in arrays]

    def run() -> Any:
        with torch.inference_mode():
            return function(*operands)

    return run


def onnx_node(
    op: str, x: np.ndarray, *constants: np.ndarray, opset: int = 21, **attrs: Any
) -> Callable[[], Any]:
    """One operator. Operands after the first are initialisers, so it may pack them once."""
    names = [f"constant{number}" for number in range(len(constants))]
    graph = helper.make_graph(
        [helper.make_node(op, ["x", *names], ["y"], **attrs)],
        op,
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [helper.make_empty_tensor_value_info("y")],
        list(map(numpy_helper.from_array, constants, names)),
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    session = onnx_session(model.SerializeToString())
    return lambda: session.run(None, {"x": x})


@contextmanager
def onnx_file(
    model: torch.nn.Module, example: dict[str, torch.Tensor], varying_axes: Any = None
) -> Iterator[str]:
    """The path of a whole model, with the inputs that `example` names."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = f"{folder}/model.onnx"
        options = {"input_names": list(example), "dynamic_axes": varying_axes, "dynamo": False}
        torch.onnx.export(model.eval(), tuple(example.values()), path, **options)
        yield path


def exported(
    model: torch.nn.Module, example: dict[str, torch.Tensor], varying_axes: Any = None
) -> onnxruntime.InferenceSession:
    with onnx_file(model, example, varying_axes) as path:
        return onnx_session(path)


def onnx_session(model: bytes | str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin within a run, but not on into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options)
