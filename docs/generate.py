"""Write the reference pages from the code: `python docs/generate.py [FOLDER]`."""

import inspect
import pkgutil
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import numpy as np

from opwire.array_api.catalog import FRONT_ENDS, served_functions
from opwire.optim import Optimizer
from opwire.prims import dtypes
from opwire.prims.core import PRIMITIVES, Primitive
from opwire.prims.elementwise import ELEMENTWISE

NOTICE = "<!-- Written by docs/generate.py. Edit the docstrings, and run it again. -->"
# Namespaces that no served function is in.
PYTHON_ONLY_NAMESPACES = ("opwire.aclnn.rt", "opwire.aclnn.util", "opwire.nn.init", "opwire.optim")
# Decorators that a namespace imports for its own use.
NOT_PUBLIC = ("api", "lifted")
PRIMITIVES_INTRODUCTION = """\
These are the operators that [batches](../protocol.md#batches) name. Inputs are in order; `x...`
stands for any number of them, and `x?` may be left out. Every attribute must be given. Axes are
non-negative, distinct and ascending. Each rule is in the module of `client/opwire/prims/` that its
section is named for."""


def page(title: str, *paragraphs: str) -> str:
    return "\n\n".join(filter(None, [NOTICE, f"# {title}", *paragraphs])) + "\n"


def namespace_of(name: str) -> str:
    return f"opwire.{name}".rpartition(".")[0]


def is_public_function(name: str, value: Any) -> bool:
    """A class with a lower-case name, such as `custom_vjp`, counts, and so does an optimiser."""
    if name.startswith("_") or name in NOT_PUBLIC or value is Optimizer:
        return False
    is_class = inspect.isclass(value) and (name.islower() or issubclass(value, Optimizer))
    return (inspect.isfunction(value) or is_class) and value.__module__.startswith("opwire.")


def python_only_functions() -> dict[str, Callable[..., Any]]:
    """The functions that the public namespaces export and servers do not offer."""
    served, found = served_functions(), {}
    offered = set(served.values())
    for namespace in {*FRONT_ENDS, *PYTHON_ONLY_NAMESPACES, *map(namespace_of, served)}:
        module = pkgutil.resolve_name(namespace)
        for name in getattr(module, "__all__", vars(module)):
            value, dotted = getattr(module, name), f"{namespace}.{name}".removeprefix("opwire.")
            if is_public_function(name, value) and value not in offered and dotted not in served:
                found[dotted] = value
    return found


def function_pages() -> dict[str, str]:
    """A page for each namespace."""
    entries, served = defaultdict(list), served_functions()
    for name, function in sorted((served | python_only_functions()).items()):
        mark = "" if name in served else " (Python only)"
        entries[namespace_of(name)] += [
            f"## {name.rpartition('.')[2]}",
            f"`{name}{plain_signature(function)}`{mark}",
            inspect.getdoc(function),
        ]
    return {title: page(title, *paragraphs) for title, paragraphs in sorted(entries.items())}


def plain_signature(function: Callable[..., Any]) -> inspect.Signature:
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([x.replace(annotation=x.empty) for x in parameters])


def wire_type(annotation: Any) -> str:
    """An attribute's type as it is spelled in a message."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return " or ".join(f'"{x}"' if isinstance(x, str) else str(x) for x in arguments)
    if origin in (Union, UnionType):
        return " or ".join(map(wire_type, arguments))
    if origin is tuple:
        return f"[{', '.join(map(wire_type, arguments))}]"
    words = {np.dtype: "dtype name", type(None): "null", ...: "..."}
    return words.get(origin or annotation) or annotation.__name__


def primitive_entry(primitive: Primitive) -> list[str]:
    inputs, attributes = [], []
    for x in inspect.signature(primitive.rule, eval_str=True).parameters.values():
        if x.kind is x.KEYWORD_ONLY:
            attributes.append(f"`{x.name}: {wire_type(x.annotation)}`")
        elif x.kind is x.VAR_POSITIONAL:
            inputs.append(f"{x.name}...")
        else:
            inputs.append(x.name if x.default is x.empty else f"{x.name}?")
    accepted = ELEMENTWISE.get(primitive)
    facts = [
        f"`{primitive.name}({', '.join(inputs)})`",
        f" with {', '.join(attributes)}" if attributes else "",
        f", for {dtypes.describe(accepted)} elements" if accepted else "",
    ]
    return [f"### {primitive.name}", "".join(facts), inspect.getdoc(primitive.rule) or ""]


def primitives_page() -> str:
    sections = defaultdict(list)
    for _, primitive in sorted(PRIMITIVES.items()):
        sections[primitive.rule.__module__] += primitive_entry(primitive)
    paragraphs = [PRIMITIVES_INTRODUCTION]
    for module, entries in sorted(sections.items()):
        paragraphs += [f"## {module.split('.')[-1]}", inspect.getdoc(sys.modules[module]), *entries]
    return page("Primitives", *paragraphs)


def main(folder: Path) -> None:
    pages = {**function_pages(), "primitives": primitives_page()}
    pages["README"] = page(
        "Reference",
        "Each function is shown under the name that `POST /v1/ops/{name}` takes, "
        "unless it is marked Python only. In Python, put `opwire.` before it.",
        "\n".join(f"- [{name}]({name}.md)" for name in pages),
    )
    folder.mkdir(exist_ok=True)
    for earlier in folder.glob("*.md"):
        if earlier.read_text("utf-8").startswith(NOTICE):
            earlier.unlink()
    for name, text in pages.items():
        (folder / f"{name}.md").write_text(text, "utf-8", newline="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "reference")
