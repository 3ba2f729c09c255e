"""Containers of arrays: dicts, lists, tuples, dataclasses and JAX's own, nested to any depth."""

import copy
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from fedserve.tensors.arrays import is_array

Path = tuple[Any, ...]


class Opened(NamedTuple):
    children: dict[Any, Any]
    rebuild: Callable[[dict[Any, Any]], Any]
    """A container of the same kind, with other children."""


def opened(node: Any) -> Opened | None:
    """None for a leaf."""
    kind: Any = type(node)
    if isinstance(node, Mapping):
        plain = dict if isinstance(node, defaultdict) else kind
        return Opened(dict(node.items()), (lambda c: kind(**c)) if is_dataclass(node) else plain)
    if isinstance(node, tuple) and hasattr(node, "_asdict"):
        return Opened(node._asdict(), lambda children: kind(**children))
    if isinstance(node, list | tuple):
        return Opened(dict(enumerate(node)), lambda children: kind(list(children.values())))
    if is_array(node) or isinstance(node, type):
        return None
    if "jax" in sys.modules and node is not None and (registered := _opened_by_jax(node)):
        return registered
    if is_dataclass(node) or isinstance(node, SimpleNamespace):
        return Opened(dict(getattr(node, "__dict__", {})), partial(_with_attributes, node))
    return None


def _opened_by_jax(node: Any) -> Opened | None:
    trees = sys.modules["jax"].tree_util
    children, form = trees.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)
    if trees.treedef_is_leaf(form):
        return None
    named = {trees.keystr(path).strip(".[]'<>"): child for path, child in children}
    return Opened(named, lambda children: form.unflatten(children.values()))


def _with_attributes(node: Any, attributes: dict[Any, Any]) -> Any:
    changed = copy.copy(node)
    vars(changed).update(attributes)
    return changed


def leaves(nest: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if is_array(nest) or (node := opened(nest)) is None:
        yield path, nest
        return
    for key, child in node.children.items():
        yield from leaves(child, (*path, key))


def mapped(change: Callable[[Path, Any], Any], nest: Any, path: Path = ()) -> Any:
    """A new nest of the same form, with each leaf changed."""
    if is_array(nest) or (node := opened(nest)) is None:
        return change(path, nest)
    children = node.children.items()
    return node.rebuild({key: mapped(change, child, (*path, key)) for key, child in children})
