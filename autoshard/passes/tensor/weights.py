"""Finds the weights that are large enough to be worth a split."""

import itertools
import math
from collections.abc import Mapping, Sequence

import jax.numpy as jnp

from autoshard.ir.graph import Value
from autoshard.ir.leaves import Leaf, Role
from autoshard.passes.flow import Node
from autoshard.passes.lineage import Lineage, Visit

_NEGLIGIBLE_SHARE = 0.02
_ALWAYS_LARGE = 128 * 128
_NARROW = 16
"""Routers, low-rank adapters and stacked biases are at least this much longer than wide."""


def _could_be_weight(leaf: Leaf, node: Node) -> bool:
    (value,) = node.results
    if sum(length > 1 for length in value.shape) < 2 or 0 in value.shape:
        return False
    is_replaced = node.operands not in ((), (value,))
    if leaf.role is Role.OPTIMIZER or (leaf.role is Role.STATE and is_replaced):
        return False
    is_quantised = jnp.issubdtype(value.dtype, jnp.integer) and value.dtype.itemsize == 1
    return leaf.role is Role.PARAMETER or is_quantised or jnp.issubdtype(value.dtype, jnp.inexact)


def _is_slight(value: Value) -> bool:
    *_, width, length = sorted(value.shape)
    return math.prod(value.shape) < _ALWAYS_LARGE or width * _NARROW <= length


def _negligible(weights: Mapping[int, Value]) -> set[int]:
    """The smallest slight weights, up to a share of all. Those of one size go together."""
    allowance = _NEGLIGIBLE_SHARE * sum(value.nbytes for value in weights.values())
    slight = sorted((value.nbytes, i) for i, value in weights.items() if _is_slight(value))
    found: set[int] = set()
    for size, group in itertools.groupby(slight, key=lambda entry: entry[0]):
        members = [index for _, index in group]
        if (allowance := allowance - size * len(members)) < 0:
            break
        found.update(members)
    return found


def large_weights(lineage: Lineage, leaves: Sequence[Leaf], devices: int) -> dict[int, list[Visit]]:
    """The large inputs that the forward pass applies to data, each with its way there."""
    nodes, found = lineage.flow.nodes, {}
    for index, leaf in enumerate(leaves):
        (value,) = nodes[index].results
        if value not in lineage.from_data and _could_be_weight(leaf, nodes[index]):
            visits = list(lineage.visits(value, devices, lineage.forward))
            if any(visit.meets_data for visit in visits):
                found[index] = visits
    small = _negligible({index: nodes[index].results[0] for index in found})
    return {index: visits for index, visits in found.items() if index not in small}
