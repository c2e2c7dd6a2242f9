"""Finds which of the batch's arrays have the sequence as a dimension."""

import jax.numpy as jnp

from autoshard.errors import ShardingError
from autoshard.ir.graph import Value
from autoshard.ir.placement import divides, group_size
from autoshard.passes.analysis.dimension_groups import DimensionGroups
from autoshard.passes.analysis.lineage import Lineage, is_product
from autoshard.passes.sharding.annotations import Annotations, Annotator
from autoshard.rules.rule import dim_of
from autoshard.strategies import ContextParallel


def _are_features(lineage: Lineage, values: dict[int, Value], dims: dict[int, int]) -> set[int]:
    """The arrays whose dimension is one of a weight's too, as that of one-hot labels is."""
    groups = DimensionGroups(lineage.flow, lineage.forward, "", 1)
    of_input = {index: groups.through(value, dims[index]) for index, value in values.items()}
    of_weights = {
        group
        for node, crossing in groups.crossing.items()
        if is_product(node)
        for operand, held in zip(node.inputs, node.rule.operands, strict=True)
        if operand not in lineage.from_data
        for factor, group in crossing.items()
        if dim_of(held, factor) is not None
    }
    return {index for index, group in of_input.items() if group in of_weights}


def _sequence_dims(annotations: Annotations, dim: int, label: str) -> dict[int, int]:
    """The sequence's dimension in each input that has one, whether or not it divides."""
    lineage, leaves = annotations.lineage, annotations.inputs.leaves
    values = {index: annotations.values[index] for index in annotations.inputs.batch}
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


def annotate_sequences(annotations: Annotations, strategy: ContextParallel) -> None:
    """Splits the sequence in each of the batch's arrays where it divides.

    The others are padded or sliced first, and `regularize` decides which.
    """
    label = f"ContextParallel({strategy.axis!r})"
    annotations.sequences = _sequence_dims(annotations, strategy.dim, label)
    for index, dim in annotations.sequences.items():
        axes = (*annotations.constraints[index].dims[dim], *strategy.axes)
        if divides(annotations.values[index].shape[dim], group_size(axes, annotations.sizes)):
            annotations.split(index, dim, strategy.axes, label, Annotator.STRATEGY)
