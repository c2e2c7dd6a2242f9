"""Finds the weights that neither Flax nor a float dtype marks as such, as in a quantised base."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp

from autoshard.ir.graph import Value
from autoshard.ir.leaves import Leaf, Role
from autoshard.passes.flow import Kind
from autoshard.passes.lineage import Lineage, is_lookup, is_product


def _is_applied(lineage: Lineage, weight: Value) -> bool:
    """Whether it is unpacked and scaled, with no data, into a product's operand or a table."""
    may_be_table = weight.dtype.itemsize == 1 or jnp.issubdtype(weight.dtype, jnp.inexact)
    pending, seen = [weight], {weight}
    while pending:
        for node, index in lineage.flow.consumers.get(pending.pop(), ()):
            if node not in lineage.forward:
                continue
            if lineage.from_data.isdisjoint(node.operands):
                is_onward = node.kind is not Kind.INPUT and not node.rule.reductions
                if is_product(node) or is_lookup(node) or is_onward:
                    pending += [value for value in node.results if value not in seen]
                    seen.update(node.results)
            elif is_product(node) or (is_lookup(node) and index == 0 and may_be_table):
                return True
    return False


def with_frozen_weights(lineage: Lineage, leaves: Sequence[Leaf]) -> list[Leaf]:
    """The leaves, with the role of a parameter for each such weight."""

    def is_weight(leaf: Leaf, index: int) -> bool:
        node = lineage.flow.nodes[index]
        (value,) = node.results
        if leaf.role in (Role.PARAMETER, Role.OPTIMIZER) or value in lineage.from_data:
            return False
        # Statistics and caches are floats too, but they are vectors, or the step replaces them.
        is_kept = leaf.role is Role.STATE and node.operands in ((), (value,))
        is_matrix = is_kept and len(value.shape) > 1 and jnp.issubdtype(value.dtype, jnp.inexact)
        is_quantised = bool(value.shape) and jnp.issubdtype(value.dtype, jnp.integer)
        return (is_matrix or is_quantised) and _is_applied(lineage, value)

    return [
        dataclasses.replace(leaf, role=Role.PARAMETER) if is_weight(leaf, index) else leaf
        for index, leaf in enumerate(leaves)
    ]
