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
