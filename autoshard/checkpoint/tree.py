"""A user's state as plain dicts and lists of named leaves, and back."""

from collections.abc import Mapping
from typing import Any

import jax
from flax.core import meta
from flax.traverse_util import unflatten_dict

from autoshard.capture.arguments import Template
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
        outline, plain, objects = separate(state, lambda _: False, is_setting=callable)
        flat = FlatObjects.of(objects)
        values, contents = jax.tree.flatten((plain, flat.values()))
        self._template = Template(outline, contents, flat.structure.graphdef)
        # Numbers stand for the leaves, since one array may be in the state twice.
        numbered, slots = jax.tree.unflatten(contents, range(len(values)))
        paths = [(index, *map(str, path)) for _, index, *path in flat.paths]
        nested = unflatten_dict(dict(zip(paths, slots, strict=True)))
        as_dicts = [nested.get(index, {}) for index in range(len(objects))]
        self._names = [""] * len(values)
        self.skeleton = self._visit(outline.fill(numbered, as_dicts), ())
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
        state, _ = self._template.fill([leaves[name] for name in self._names])
        return state

    def _visit(self, node: Any, path: tuple[str, ...]) -> Any:
        """The skeleton of `node`. It notes the name of each numbered leaf on the way."""
        if type(node) is int:
            self._names[node] = ".".join(path)
            return self._names[node]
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
