"""Finds where a step rearranges the rows of its batch before any weight touches them.

`x[permutation]` and `jnp.roll(x, 1, 0)` need all rows at once, so propagation loses the batch
there. What they give is the batch that the model sees, and is split again.
"""

from collections.abc import Mapping

import jax.numpy as jnp

from autoshard.ir.graph import Value
from autoshard.passes.flow import Flow, Kind, Node

_MOVING_ROWS = ("gather", "concatenate", "pad", "dynamic_slice")


def shuffled_batches(flow: Flow, batch: Mapping[Node, int]) -> dict[Value, int]:
    """The values that may be such a batch, in program order, each with its rows' dimension."""
    data = {node.results[0]: dim for node, dim in batch.items()}
    kinds_of_rows = {(len(x.shape), dim, x.shape[dim]) for x, dim in data.items()}
    from_data, from_weights = set(data), set[Value]()
    found: dict[Value, int] = {}
    for node in flow.nodes:
        if node.kind is Kind.INPUT:
            value = node.results[0]
            if value not in data and value.shape and jnp.issubdtype(value.dtype, jnp.inexact):
                from_weights.add(value)
        elif not from_weights.isdisjoint(node.operands):
            from_weights.update(node.results)
        elif not from_data.isdisjoint(node.operands):
            from_data.update(node.results)
            if node.op is not None and node.op.name in _MOVING_ROWS and not node.in_region:
                value = node.results[0]
                for rank, dim, rows in sorted(kinds_of_rows):
                    if len(value.shape) == rank and value.shape[dim] == rows:
                        found.setdefault(value, dim)
    return found
