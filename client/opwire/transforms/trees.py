"""Nested tuples, lists and dicts, taken apart into their leaves and put together again."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

# Puts leaves into the places that the flattened tree's leaves had.
Rebuild = Callable[[Iterable[Any]], Any]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """The tree with `function` applied to each leaf. None is an empty branch."""
    if isinstance(tree, dict):
        mapped = tree.copy()
        mapped.update((key, map_leaves(function, branch)) for key, branch in tree.items())
        return mapped
    if isinstance(tree, list | tuple):
        branches = [map_leaves(function, branch) for branch in tree]
        return getattr(tree, "_make", type(tree))(branches)
    return None if tree is None else function(tree)


def flatten(tree: Any) -> tuple[list[Any], Rebuild]:
    leaves: list[Any] = []
    skeleton = map_leaves(lambda leaf: leaves.append(leaf) or True, tree)  # type: ignore[func-returns-value]

    def rebuild(new_leaves: Iterable[Any]) -> Any:
        supply: Iterator[Any] = iter(new_leaves)
        return map_leaves(lambda _: next(supply), skeleton)

    return leaves, rebuild


def _branch_pairs(function: str, name: str, guide: Any, tree: Any) -> list[tuple[Any, Any]]:
    """The branches of two nodes side by side, in the order of `tree`. Lists match tuples."""
    if isinstance(guide, dict) and isinstance(tree, dict) and guide.keys() == tree.keys():
        return [(guide[key], branch) for key, branch in tree.items()]
    if all(isinstance(node, list | tuple) for node in (guide, tree)) and len(guide) == len(tree):
        return list(zip(guide, tree, strict=True))
    raise ValueError(f"opwire.{function}: {name} has {_outline(guide)}; expected {_outline(tree)}")


def _outline(node: Any) -> str:
    if isinstance(node, dict):
        return f"a dict with keys {list(node)}"
    if isinstance(node, list | tuple):
        return f"a sequence of {len(node)}"
    return "None" if node is None else "a single value"


def spread_prefix(function: str, name: str, prefix: Any, tree: Any) -> list[Any]:
    """For each leaf of `tree`, the leaf or None in `prefix` that it lies under."""
    if not isinstance(prefix, dict | list | tuple):
        return [prefix] * len(flatten(tree)[0])
    pairs = _branch_pairs(function, name, prefix, tree)
    return [leaf for pair in pairs for leaf in spread_prefix(function, name, *pair)]


def matching_leaves(function: str, name: str, given: Any, tree: Any) -> list[Any]:
    """For each leaf of `tree`, what `given` has in its place."""
    if not isinstance(tree, dict | list | tuple):
        return [] if tree is None else [given]
    pairs = _branch_pairs(function, name, given, tree)
    return [leaf for pair in pairs for leaf in matching_leaves(function, name, *pair)]
