"""A user's state as plain dicts and lists of named leaves, and back."""

from collections.abc import Mapping
from typing import Any

import jax
from flax.core import meta
from flax.nnx import graphlib

from autoshard.capture.nnx_objects import FlatObjects
from autoshard.capture.outline import separate
from autoshard.errors import ShardingError

# Orbax stores only containers, so a state that is one bare leaf gets this name.
BARE_LEAF = "value"


class NamedState:
    """A state taken apart. A Variable that several modules share is one leaf.

    Attributes:
        leaves: By dotted path, which has no boxes and no `.value`.
        skeleton: The state as dicts and lists, with its leaves' names in their place.
    """

    def __init__(self, state: Any) -> None:
        # An Equinox layer's activation function is part of the structure, and comes from `like`.
        self._outline, plain, objects = separate(state, lambda _: False, is_setting=callable)
        flat = FlatObjects.of(objects)
        self._graphdef = flat.structure.graphdef
        self._slots: list[list[tuple[list[str], Any]]] = [[] for _ in objects]
        values, self._contents = jax.tree.flatten((plain, flat.values()))
        # Numbers stand for the leaves, since one array may be in the state twice.
        numbered, slots = jax.tree.unflatten(self._contents, range(len(values)))
        for (_, owner, *path), slot in zip(flat.paths, slots, strict=True):
            self._slots[int(owner)].append(([str(key) for key in path], slot))
        self._names = [""] * len(values)
        owners = [_Object(index) for index in range(len(objects))]
        self.skeleton = self._visit(self._outline.fill(numbered, owners), ())
        if isinstance(self.skeleton, str):
            self._names, self.skeleton = [BARE_LEAF], {BARE_LEAF: BARE_LEAF}
        self.leaves = dict(zip(self._names, values, strict=True))
        if len(self.leaves) < len(values):
            twice = next(name for name in self._names if self._names.count(name) > 1)
            raise ShardingError(
                f"Two leaves of the state have the path {twice!r}, and a checkpoint names its "
                "leaves by path. Rename a key."
            )

    def rebuild(self, leaves: Mapping[str, Any]) -> Any:
        """The same structure around other leaves, with new NNX objects."""
        plain, values = jax.tree.unflatten(self._contents, [leaves[name] for name in self._names])
        objects, _ = graphlib.unflatten(self._graphdef, values)
        return self._outline.fill(plain, objects)

    def _visit(self, node: Any, path: tuple[str, ...]) -> Any:
        if type(node) is int:
            self._names[node] = ".".join(path)
            return self._names[node]
        if isinstance(node, _Object):
            return self._visit(_nest(self._slots[node.index]), path)
        if callable(node) and jax.tree_util.all_leaves([node]):
            return None
        children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
        if isinstance(node, meta.AxisMetadata) and len(children) == 1:
            return self._visit(children[0][1], path)
        named = {jax.tree_util.keystr(keys, simple=True): child for keys, child in children}
        visited = {key: self._visit(child, (*path, key)) for key, child in named.items()}
        if type(node) in (list, tuple):
            return list(visited.values())
        return visited if visited or isinstance(node, dict) else None


class _Object:
    """Stands for one of the state's NNX objects."""

    def __init__(self, index: int) -> None:
        self.index = index


def _nest(slots: list[tuple[list[str], Any]]) -> Any:
    nested: dict[str, Any] = {}
    for path, value in slots:
        if not path:  # The object is itself a Variable.
            return value
        level = nested
        for key in path[:-1]:
            level = level.setdefault(key, {})
        level[path[-1]] = value
    return nested
