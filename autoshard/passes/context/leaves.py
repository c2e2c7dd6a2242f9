"""Finds which of the batch's arrays have the sequence as a dimension."""

from collections.abc import Sequence

import jax.numpy as jnp

from autoshard.errors import ShardingError
from autoshard.ir.graph import Value
from autoshard.ir.leaves import Leaf
from autoshard.passes.lineage import Lineage, dim_of, is_product
from autoshard.passes.strands import Strands


def _are_features(lineage: Lineage, values: dict[int, Value], dims: dict[int, int]) -> set[int]:
    """The arrays whose dimension is one of a weight's too, as that of one-hot labels is."""
    strands = Strands(lineage.flow, lineage.forward, "", 1)
    of_input = {index: strands.through(value, dims[index]) for index, value in values.items()}
    of_weights = {
        strand
        for node, crossing in strands.crossing.items()
        if is_product(node)
        for operand, held in zip(node.operands, node.rule.operands, strict=True)
        if operand not in lineage.from_data
        for factor, strand in crossing.items()
        if dim_of(held, factor) is not None
    }
    return {index for index, strand in of_input.items() if strand in of_weights}


def sequence_dims(
    lineage: Lineage, leaves: Sequence[Leaf], batch: Sequence[int], dim: int, label: str
) -> dict[int, int]:
    """The sequence's dimension in each input that has one, whether or not it divides."""
    values = {index: lineage.flow.nodes[index].results[0] for index in batch}
    dims = {
        index: dim % len(value.shape)
        for index, value in values.items()
        if -len(value.shape) < dim < len(value.shape) and value.shape[dim] > 1
    }
    if not dims:
        shapes = ", ".join(f"{leaves[i].name} {value.shape}" for i, value in values.items())
        raise ShardingError(
            f"{label} finds no sequence in dimension {dim} of the batch: {shapes}. Pass dim= to "
            "say where it is, or use DataParallel."
        )
    floats = {i: values[i] for i in dims if jnp.issubdtype(values[i].dtype, jnp.inexact)}
    features = _are_features(lineage, floats, dims) if len(dims) > 1 else set()
    return {index: dim for index, dim in dims.items() if index not in features} or dims
