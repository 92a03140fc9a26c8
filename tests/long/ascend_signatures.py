"""Compares torch_npu's signatures with the vendor's, in checkouts of op-plugin and Ascend/pytorch.

    python -m tests.long.ascend_signatures OP_PLUGIN PYTORCH

It prints each difference from the schemas or the manual, and fails if there is one. With
--missing, it also lists the operators that the vendor exposes and opwire lacks.
"""

import argparse
import inspect
import re
import sys
from collections import defaultdict
from pathlib import Path

import torch

import opwire.torch  # noqa: F401
from opwire.torch.custom_schemas import namespace_of
from opwire.torch_npu.signatures import OPERATORS, TRAITS


def vendor_schemas(op_plugin, pytorch):
    """The overloads of each operator, and the names of those that are exposed."""
    tables = (
        op_plugin / "op_plugin/config/op_plugin_functions.yaml",
        pytorch / "torch_npu/csrc/aten/npu_native_functions.yaml",
    )
    entries = [x for table in tables for x in table.read_text("utf-8").split("- func: ")[1:]]
    texts = [entry.partition("\n")[0] for entry in entries]
    exposed = {re.match(r"\w+", entry)[0] for entry in entries if re.search(r"\n +exposed:", entry)}
    for path in (op_plugin / "op_plugin/ops/atb").glob("*.cpp"):
        calls = re.findall(r'm\.def\(\s*((?:"[^"]*"\s*)+)', path.read_text("utf-8"))
        texts += ["".join(re.findall(r'"([^"]*)"', call)) for call in calls]
    schemas = defaultdict(list)
    for text in texts:
        # Overloads by the names of axes are left out, as the device has no named tensors.
        if re.match(r"\w+", text)[0] in OPERATORS and "Dimname" not in text:
            schemas[re.match(r"\w+", text)[0]].append(torch._C.parse_schema(text))
    return schemas, exposed


def _is_optional(argument):
    return isinstance(argument.type, torch.OptionalType)


def _is_written(argument):
    return argument.alias_info is not None and argument.alias_info.is_write


def _plain(value):
    return list(value) if isinstance(value, tuple) else value


def schema_differences(name, schema):
    parameters, traits = inspect.signature(OPERATORS[name]).parameters, TRAITS[name]
    added = {*traits.out, *["workspace"][: traits.workspace]}
    theirs = {
        traits.spelled.get(x.name, x.name): x for x in schema.arguments if x.name not in added
    }
    wanted = [name for name, x in theirs.items() if not x.kwarg_only]
    ours = [name for name, x in parameters.items() if x.kind is not x.KEYWORD_ONLY]
    if ours[: len(wanted)] != wanted:
        yield f"the positional arguments are {ours}; the vendor's are {wanted}"
    packet = getattr(getattr(torch.ops, namespace_of(name)), name)
    registered = getattr(packet.default, "_schema", None)
    declared = {x.name: x for x in registered.arguments} if registered else {}
    for key, argument in theirs.items():
        if key not in parameters:
            yield f"lacks {key}"
            continue
        if (
            argument.has_default_value()
            and _plain(parameters[key].default) != argument.default_value
        ):
            yield f"{key} defaults to {parameters[key].default}, not {argument.default_value}"
        if key in declared and _is_optional(argument) and not _is_optional(declared[key]):
            yield f"{key} does not take None"
        if _is_written(argument) and key not in traits.writes:
            yield f"{key} is not marked as written"
    if registered and len(registered.returns) != len(schema.returns):
        yield f"gives {len(registered.returns)} results; the vendor's gives {len(schema.returns)}"


def manual_differences(name, page):
    parameters, traits = inspect.signature(OPERATORS[name]).parameters, TRAITS[name]
    text = (
        page.read_text("utf-8").replace("\\_", "_").partition("函数原型")[2].partition("\n## ")[0]
    )
    for listed in re.findall(rf"\b{name}\((.*?)\) *(?:->|$)", text, re.DOTALL | re.MULTILINE):
        for item in re.sub(r"\[.*?\]|\(.*?\)", "", listed).split(","):
            words = re.findall(r"\w+", re.split("[=:]", item)[0])
            if words and words[-1] not in {*parameters, *traits.spelled, *traits.out}:
                yield f"does not take the manual's {words[-1]}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("op_plugin", type=Path)
    parser.add_argument("pytorch", type=Path)
    parser.add_argument("--missing", action="store_true")
    options = parser.parse_args()
    schemas, exposed = vendor_schemas(options.op_plugin, options.pytorch)
    found = {
        (name, text)
        for name, overloads in schemas.items()
        for schema in overloads
        for text in schema_differences(name, schema)
    }
    pages = [
        (name, page)
        for page in (options.op_plugin / "docs/zh/custom_APIs").rglob("*torch_npu-*.md")
        if (name := page.stem.rpartition("torch_npu-")[2]) in OPERATORS
    ]
    found |= {(name, text) for name, page in pages for text in manual_differences(name, page)}
    for name, text in sorted(found):
        print(f"{name}: {text}")
    print(f"{len(found)} differences, in {len(schemas)} operators' schemas and {len(pages)} pages")
    if options.missing:
        print(f"of {len(exposed)} exposed, opwire lacks", *sorted(exposed - OPERATORS.keys()))
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
