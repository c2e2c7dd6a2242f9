"""Checks that the copies of one dimension can each take a part of the next.

That gives what other compilers call sub-axes: 2 key-value heads with 4 query heads each become 4
with 2 each. A position of the second dimension then means nothing without one of the first.
"""

import itertools
from collections.abc import Sequence

from autoshard.ir.flops import ATTENTION, PRODUCTS
from autoshard.ir.graph import Value
from autoshard.ir.operations import RESHAPES, VIEWS
from autoshard.passes.analysis.flow import Node, NodeKind
from autoshard.passes.forms.dimensions import JOINS, Dimension, Dimensions
from autoshard.rules.elementwise import ELEMENTWISE
from autoshard.rules.rule import Dims

_IGNORE_POSITIONS = frozenset(
    {*ELEMENTWISE, *VIEWS, *JOINS, *ATTENTION, "stack", "unstack", "dot_general"}
    | {"reduce_sum", "reduce_max", "reduce_min", "dynamic_slice", "dynamic_update_slice"}
)


def _is_beside(dims: Dims, major: int | None, factor: int) -> bool:
    """Whether an array that has `factor` has `major` too, and just before it if they are merged."""
    for factors in dims:
        if factor in factors and len(factors) > 1:
            return factors[: factors.index(factor) + 1][-2:] == (major, factor)
    return (factor,) not in dims or (major,) in dims


def _is_uniform(dimensions: Dimensions, value: Value, group: Dimension) -> bool:
    """Whether the array is the same at each position of `group`, as a broadcast mask is."""
    node = dimensions.flow.producers[value]
    if node.kind is NodeKind.INPUT or node.kind is NodeKind.CARRY or node.name == "iota":
        return False
    if node.kind is NodeKind.OP and node.name not in (*ELEMENTWISE, *RESHAPES):
        return False
    along = [
        operand
        for operand in node.inputs
        if any(dimensions.of_values.get((operand, d)) is group for d in range(len(operand.shape)))
    ]
    is_new = node.name == "broadcast_in_dim" and not along
    return is_new or (bool(along) and all(_is_uniform(dimensions, each, group) for each in along))


def _keeps_together(dimensions: Dimensions, node: Node, major: Dimension, factor: int) -> bool:
    if node.kind is NodeKind.INPUT or not node.outputs:
        return False
    if node.kind is NodeKind.OP and node.name not in _IGNORE_POSITIONS:
        return False
    own = [f for f in range(len(node.rule.sizes)) if dimensions.of_factors.get((node, f)) is major]
    group, may_lack = dimensions.of_factors[node, factor], factor not in node.rule.reductions
    return len(own) < 2 and all(
        _is_beside(dims, own[0] if own else None, factor)
        or (may_lack and (factor,) in dims and _is_uniform(dimensions, value, group))
        for value, dims in node.sides()
    )


def _may_share(dimensions: Dimensions, major: Dimension, group: Dimension) -> bool:
    """Whether each array that varies along `group` has `major`, and no node asks for positions."""
    return not (group.whole_at or group.reaches_update) and all(
        _keeps_together(dimensions, node, major, factor) for node, factor in group.factors
    )


def sharable(dimensions: Dimensions, major: Dimension) -> list[Dimension]:
    """The factors that follow `major` in a merged dimension, and that its copies could share."""
    products = [dimensions.product(side, False) for side in major.merged]
    pairs = (pair for product in products for pair in itertools.pairwise(product.factors))
    followers = dict.fromkeys(minor for first, minor in pairs if first is major)
    return [g for g in followers if not dimensions.is_mixed(g) and _may_share(dimensions, major, g)]


def shares_all_work(dimensions: Dimensions, major: Dimension, groups: Sequence[Dimension]) -> bool:
    """Whether each product of activations has one of the groups, so that no copy repeats it."""
    shared = {node for group in groups for node, _ in group.factors}
    return all(
        node in shared
        for node, _ in major.factors
        if node.name in (*PRODUCTS, *ATTENTION) and node in dimensions.lineage.forward
        if dimensions.lineage.from_data.issuperset(node.inputs[:2])
    )
