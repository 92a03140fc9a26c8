"""What opwire does not offer. Programs import these without using them, so only use raises."""

from typing import Any

_CODE = "a server runs no code of its users; write the operator with other operators"
_DATA = "read the data with GeneratorDataset"
_GRAPH = "opwire has no MindIR graphs; save_checkpoint saves the weights"
_SPLIT = "a MindSpore program runs on one device"
_TOOLS = "it reports on MindSpore's own runtime"

_REASONS = {
    _CODE: "Custom CustomRegOp DataType TBERegOp AiCPURegOp op_info_register",
    _DATA: """
        FileReader FileWriter MindDataset TFRecordDataset CLUEDataset CSVDataset CocoDataset
        DatasetCache GraphData ManifestDataset Schema TextFileDataset VOCDataset Vocab Lookup
        BertTokenizer PaddedDataset
    """,
    _GRAPH: "export load load_mindir GraphCell",
    _SPLIT: """
        build_searched_strategy load_distributed_checkpoint merge_sliced_parameter
        set_algo_parameters Layout
    """,
    _TOOLS: """
        Profiler SummaryCollector SummaryRecord HistogramSummary ImageSummary ScalarSummary
        TensorSummary
    """,
    "THOR is left out; use another optimiser": "ConvertModelUtils thor",
    "opwire's gradients are dense": "RowTensor",
}


def refusing(name: str, reason: str) -> type:
    """A class that can be named and subclassed, and that raises when it is called."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"opwire does not offer MindSpore's {name}: {reason}")

    return type(name, (), {"__init__": refuse, "is_offered": False})


REFUSED = {name: refusing(name, why) for why, names in _REASONS.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name not in REFUSED:
        raise AttributeError(f"{__name__} has no {name!r}")
    return REFUSED[name]
