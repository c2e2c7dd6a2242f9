"""`TensorParallel` with names: finds the dimension to split in each named layer."""

import jax.numpy as jnp

from autoshard.errors import ShardingError
from autoshard.ir.graph import Value
from autoshard.ir.placement import Axes, divides, group_size
from autoshard.passes.sharding.annotations import Annotations


def _conventional_dims(weights: dict[int, Value], style: str) -> dict[int, list[int]]:
    """For weights that reach no product that we can see: Flax's (in, out) and (vocab, dim)."""
    rank = max(len(weight.shape) for weight in weights.values())
    return {
        index: [rank - (1 if style == "column" else 2)]
        for index, weight in weights.items()
        if len(weight.shape) == rank > 1 and jnp.issubdtype(weight.dtype, jnp.number)
    }


def annotate_layers(annotations: Annotations, pattern: str, style: str, axes: Axes) -> None:
    """Splits the weights that `pattern` covers as "column", "row" or "vocab"."""
    label, weight_dims = f"TensorParallel({style}={pattern!r})", annotations.weight_dims
    weights = {i: annotations.values[i] for i in annotations.matching(pattern, label)}
    if not weights:
        return
    dims = {i: found for i, w in weights.items() if (found := weight_dims.candidates(w, style))}
    inner = weight_dims.inner_factors([weights[i] for i in dims], style)
    dims = {i: found for i, found in dims.items() if weights[i] not in inner}
    if not (dims := dims or _conventional_dims(weights, style)):
        name = annotations.inputs.leaves[min(weights)].name
        raise ShardingError(
            f"{label} covers no weight matrix, only {name} and its like. Name a linear, "
            "convolution or embedding layer, or use Place."
        )
    devices = group_size(axes, annotations.sizes)
    for index, candidates in dims.items():
        dividing = [dim for dim in candidates if divides(weights[index].shape[dim], devices)]
        if dividing[:1] != candidates[:1] and not annotations.inputs.is_regular:
            annotations.uneven[index] = candidates, axes
        elif dividing and index not in annotations.inputs.split_inside:
            annotations.split(index, dividing[0], axes, label)
