"""Nested tuples, lists, dicts and registered types, taken apart into leaves and put together."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

# Puts leaves into the places that the flattened tree's leaves had.
Rebuild = Callable[[Iterable[Any]], Any]
Split = Callable[[Any], tuple[Iterable[Any], Hashable]]
Join = Callable[[Any, list[Any]], Any]

# How each registered type comes apart and goes together.
NODES: dict[type, tuple[Split, Join]] = {}


def register_tree_node(cls: type, flatten: Split, unflatten: Join) -> None:
    """Let the transforms, `compile` and the optimisers look into objects of exactly this class.

    `flatten(obj)` returns (children, static), and `unflatten(static, children)` makes the object
    again. The children are tensors or trees. `static` is anything else, and must be hashable.
    """
    if not (isinstance(cls, type) and callable(flatten) and callable(unflatten)):
        raise TypeError("opwire.register_tree_node: expected a class and two functions")
    if cls in (tuple, list, dict, type(None)):
        raise ValueError(f"opwire.register_tree_node: {cls.__name__} is part of every tree already")
    NODES[cls] = flatten, unflatten


@dataclass
class _Unjoined:
    """A registered node in a skeleton, so that its class never sees the placeholders."""

    join: Join
    static: Hashable
    children: list[Any]


NODES[_Unjoined] = lambda x: (x.children, x), lambda x, children: x.join(x.static, children)


def map_leaves(
    function: Callable[[Any], Any], tree: Any, whole: type | tuple[()] = (), joined: bool = True
) -> Any:
    """The tree with `function` applied to each leaf, and each `whole`. None is an empty branch."""
    if type(tree) in NODES and not isinstance(tree, whole):
        split, join = NODES[type(tree)]
        children, static = split(tree)
        branches = [map_leaves(function, branch, whole, joined) for branch in children]
        return join(static, branches) if joined else _Unjoined(join, static, branches)
    if isinstance(tree, dict):
        mapped = tree.copy()
        mapped.update((key, map_leaves(function, x, whole, joined)) for key, x in tree.items())
        return mapped
    if isinstance(tree, (list, tuple)):
        branches = [map_leaves(function, branch, whole, joined) for branch in tree]
        return getattr(tree, "_make", type(tree))(branches)
    return None if tree is None else function(tree)


def flatten(tree: Any) -> tuple[list[Any], Rebuild]:
    leaves: list[Any] = []
    skeleton = map_leaves(lambda leaf: leaves.append(leaf) or True, tree, joined=False)  # type: ignore[func-returns-value]

    def rebuild(new_leaves: Iterable[Any]) -> Any:
        supply = iter(new_leaves)
        return map_leaves(lambda _: next(supply), skeleton)

    return leaves, rebuild


def _is_node(x: Any) -> bool:
    return isinstance(x, dict | list | tuple) or type(x) in NODES


def _branch_pairs(function: str, name: str, guide: Any, tree: Any) -> list[tuple[Any, Any]]:
    """The branches of two nodes side by side, in the order of `tree`. Lists match tuples."""
    if type(tree) in NODES:
        if type(guide) is type(tree):
            (ours, our_static), (theirs, static) = map(NODES[type(tree)][0], (guide, tree))
            if our_static == static:
                return _branch_pairs(function, name, list(ours), list(theirs))
    elif isinstance(guide, dict) and isinstance(tree, dict) and guide.keys() == tree.keys():
        return [(guide[key], branch) for key, branch in tree.items()]
    elif all(isinstance(node, list | tuple) for node in (guide, tree)) and len(guide) == len(tree):
        return list(zip(guide, tree, strict=True))
    raise ValueError(f"opwire.{function}: {name} has {_outline(guide)}; expected {_outline(tree)}")


def _outline(node: Any) -> str:
    if type(node) in NODES:
        static = NODES[type(node)][0](node)[1]
        return f"a {type(node).__qualname__}" + ("" if static is None else f" with {static!r}")
    if isinstance(node, dict):
        return f"a dict with keys {list(node)}"
    if isinstance(node, list | tuple):
        return f"a sequence of {len(node)}"
    return "None" if node is None else "a single value"


def spread_prefix(function: str, name: str, prefix: Any, tree: Any) -> list[Any]:
    """For each leaf of `tree`, the leaf or None in `prefix` that it lies under."""
    if not _is_node(prefix):
        return [prefix] * len(flatten(tree)[0])
    pairs = _branch_pairs(function, name, prefix, tree)
    return [leaf for pair in pairs for leaf in spread_prefix(function, name, *pair)]


def matching_leaves(function: str, name: str, given: Any, tree: Any) -> list[Any]:
    """For each leaf of `tree`, what `given` has in its place."""
    if not _is_node(tree):
        return [] if tree is None else [given]
    pairs = _branch_pairs(function, name, given, tree)
    return [leaf for pair in pairs for leaf in matching_leaves(function, name, *pair)]
