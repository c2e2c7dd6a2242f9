"""Tells frozen weights from other state, where neither Flax nor a float dtype marks them."""

import jax.numpy as jnp

from autoshard.ir.leaves import Leaf, Role
from autoshard.passes.flow import Node


def is_frozen_matrix(leaf: Leaf, node: Node) -> bool:
    """Whether an input is a matrix of numbers that the step only reads, as a quantised base is.

    Args:
        node: The input's own.
    """
    (value,) = node.results
    return (
        leaf.role is not Role.OPTIMIZER
        and node.operands in ((), (value,))
        and sum(length > 1 for length in value.shape) > 1
        and jnp.issubdtype(value.dtype, jnp.number)
    )
