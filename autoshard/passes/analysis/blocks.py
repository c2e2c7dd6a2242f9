"""Finds a model's repeated blocks and its modules from the paths of its weights.

FSDP gathers a block at a time, and a pipeline cuts between blocks.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from autoshard.ir.graph import Value
from autoshard.ir.leaves import Leaf, prefixes

_NUMBERED = re.compile(r"(?:(.*)_)?\d+")
_LEAST_SHARE_OF_A_MODEL = 0.25
"""A guess at how much of an argument's bytes one model among its elements has."""


@dataclass(eq=False)
class _Subtree:
    """`name` is its whole path, from the argument's name on."""

    name: str
    children: dict[str, "_Subtree"] = field(default_factory=dict)
    weights: list[int] = field(default_factory=list)
    size: int = 0

    def families(self) -> list[list["_Subtree"]]:
        """Its numbered children, by stem. Haiku's first of a kind has no number."""
        found = defaultdict(list)
        for key, child in self.children.items():
            if numbered := _NUMBERED.fullmatch(key):
                found[numbered[1]].append(child)
            elif f"{key}_1" in self.children and f"{key}_0" not in self.children:
                found[key].append(child)
        return list(found.values())

    def count_blocks(self) -> int:
        """The length of its longest run of repeated blocks, at any depth."""
        own = [len(f) for f in self.families() if len(f) > 1 and all(c.children for c in f)]
        return max([0, *own, *(child.count_blocks() for child in self.children.values())])

    @property
    def is_list(self) -> bool:
        return all(key.isdigit() for key in self.children)


def _trees(leaves: Mapping[int, Leaf], values: Sequence[Value]) -> list[_Subtree]:
    """One for each model."""
    roots: dict[str, _Subtree] = {}
    for index, leaf in leaves.items():
        name = ".".join((leaf.argument, *leaf.path[: leaf.model_depth]))
        branch = [roots.setdefault(name, _Subtree(name))]
        for path in prefixes(leaf.name, at_slashes=True):
            if len(path) > len(name):
                key = path[len(branch[-1].name) + 1 :]
                branch.append(branch[-1].children.setdefault(key, _Subtree(path)))
        for tree in branch:
            tree.weights.append(index)
            tree.size += values[index].nbytes
    return list(roots.values())


class _Grouper:
    def __init__(self, values: Sequence[Value], by_blocks: bool) -> None:
        self._values, self._by_blocks = values, by_blocks
        self.groups: dict[int, str] = {}

    def _is_model(self, tree: _Subtree, family: Sequence[_Subtree], size: int) -> bool:
        """Whether an element of an argument is a part of the state, as in `(params, opt_state)`."""
        if tree.size < _LEAST_SHARE_OF_A_MODEL * size:
            return tree.count_blocks() > len(family)
        has_twin = any(o is not tree and o.children.keys() == tree.children.keys() for o in family)
        return tree.count_blocks() > 0 or (not has_twin and 2 * tree.size > size)

    def _runs(self, arrays: Sequence[_Subtree]) -> None:
        """Groups the arrays of a list into layers.

        In a flat list, as Keras keeps its weights, a matrix and the vectors after it are a layer.
        """
        first = arrays[0]
        for array in arrays:
            first = array if len(self._values[array.weights[0]].shape) > 1 else first
            self.groups[array.weights[0]] = first.name

    def visit(self, tree: _Subtree, is_model: bool) -> None:
        """Groups the weights below `tree`.

        An array that lies directly in a model is a group by itself.
        """
        families = {child: family for family in tree.families() for child in family}
        arrays = [child for child in tree.children.values() if not child.children]
        if arrays and tree.is_list and (is_model or self._by_blocks):
            self._runs(arrays)
        else:
            self.groups |= {a.weights[0]: a.name if is_model else tree.name for a in arrays or ()}
        for child in (child for child in tree.children.values() if child.children):
            family = families.get(child, ())
            if is_model and tree.is_list and self._is_model(child, family, tree.size):
                self.visit(child, is_model=True)
            elif self._by_blocks and family and (len(family) > 1 or not child.count_blocks()):
                self.groups |= dict.fromkeys(child.weights, child.name)
            else:
                self.visit(child, is_model=False)


def _grouped(
    leaves: Mapping[int, Leaf], values: Sequence[Value], by_blocks: bool
) -> dict[int, str]:
    grouper = _Grouper(values, by_blocks)
    for tree in _trees(leaves, values):
        grouper.visit(tree, is_model=True)
    return {index: grouper.groups.get(index, leaf.name) for index, leaf in leaves.items()}


def find_blocks(leaves: Mapping[int, Leaf], values: Sequence[Value]) -> dict[int, str]:
    """The name of each weight's outermost repeated block, or else of its module."""
    return _grouped(leaves, values, by_blocks=True)


def find_modules(leaves: Mapping[int, Leaf], values: Sequence[Value]) -> dict[int, str]:
    """The name of the module that holds each weight."""
    return _grouped(leaves, values, by_blocks=False)
