"""Trees: arrays nested in tuples, lists and dicts. `None` is an empty subtree."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import optree

# optree sorts dict keys by default, but a batch's row count is that of its first inserted array.
# The context is never exited, and it affects only this namespace.
_TREE_NAMESPACE = "trsolver"
_TREE_SETTINGS = ExitStack()
_TREE_SETTINGS.enter_context(optree.dict_insertion_ordered(True, namespace=_TREE_NAMESPACE))


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to each leaf of `tree` and the corresponding leaves of `others`."""
    return optree.tree_map(function, tree, *others, namespace=_TREE_NAMESPACE)


def get_leaves(tree: Any) -> list[Any]:
    """Return the leaves of `tree` in the order in which `tree_map` visits them."""
    return optree.tree_leaves(tree, namespace=_TREE_NAMESPACE)


def convert_tree(function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree_map` for a tree from user code, which may contain containers unknown to optree.

    Any other mapping, list or tuple type is converted to the built-in type.
    """

    def convert_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Mapping):
            return tree_map(convert_leaf, dict(leaf))
        if isinstance(leaf, list | tuple):
            return tree_map(convert_leaf, list(leaf) if isinstance(leaf, list) else tuple(leaf))
        return function(leaf)

    return tree_map(convert_leaf, tree)


def get_template(tree: Any) -> Any:
    """Return `tree` with 0 at each leaf, so that keeping it keeps no array alive."""
    return tree_map(lambda _: 0, tree)


def pack_like(template: Any, leaves: Iterable[Any]) -> Any:
    """Nest `leaves` in the structure of `template`. This is the inverse of `get_leaves`."""
    return optree.tree_structure(template, namespace=_TREE_NAMESPACE).unflatten(leaves)


def get_signature(tree: Any) -> Hashable:
    """Return a cache key of the structure, shapes and dtypes of a tree of arrays and floats."""
    if isinstance(tree, dict):
        return tuple((key, get_signature(value)) for key, value in tree.items())
    if isinstance(tree, tuple | list):
        return tuple(map(get_signature, tree))
    if tree is None or isinstance(tree, float):
        return type(tree).__name__
    return tuple(tree.shape), tree.dtype
