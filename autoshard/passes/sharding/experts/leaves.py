"""Finds the dimension that counts the experts in their weights."""

from collections.abc import Mapping

from autoshard.errors import ShardingError
from autoshard.ir.graph import Value
from autoshard.ir.placement import Axes
from autoshard.passes.analysis.lineage import Lineage, is_split_by_hand
from autoshard.passes.sharding.annotations import Annotations, Annotator

STACK_OF_MATRICES = 3


def _first_uncut_dim(lineage: Lineage, weight: Value) -> int | None:
    """The first dimension that no loop over layers has taken off where the weight is applied."""
    visits = lineage.visits(weight)
    uses = [visit for visit in visits if lineage.meets_data(visit) or is_split_by_hand(visit.node)]
    return min((min(use.factors, default=0) for use in uses), default=None)


def _expert_dims(lineage: Lineage, weights: Mapping[str, Value], label: str) -> dict[str, int]:
    """Where each weight counts its experts. Copies that the model doesn't read are left out."""
    first = {name: _first_uncut_dim(lineage, value) for name, value in weights.items()}
    uncut = {name: dim for name, dim in first.items() if dim is not None and weights[name].shape}
    if not uncut:
        return {}
    rank = max(len(weights[name].shape) for name in uncut)
    if rank < STACK_OF_MATRICES:
        name = max(uncut, key=lambda name: len(weights[name].shape))
        raise ShardingError(
            f"{label} covers no stack of experts: {name} has shape {weights[name].shape}. Keep "
            "each layer's experts in arrays of shape (experts, in, out), as vmap makes them."
        )
    dims = {
        name: min(dim, rank - STACK_OF_MATRICES)
        for name, dim in uncut.items()
        if len(weights[name].shape) == rank
    }
    counts = {weights[name].shape[dim] for name, dim in dims.items()}
    for name in (name for name in uncut if name not in dims):
        shape = weights[name].shape
        if not (fitting := [dim for dim in range(uncut[name] + 1) if shape[dim] in counts]):
            raise ShardingError(
                f"{label} covers {name}, whose shape {shape} does not begin with the "
                f"{min(counts)} experts. Narrow the pattern to the experts' own weights."
            )
        dims[name] = fitting[-1]
    return dims


def annotate_experts(annotations: Annotations, pattern: str, axes: Axes) -> None:
    """Splits the weights that `pattern` covers by expert."""
    label, leaves = f"ExpertParallel(experts={pattern!r})", annotations.inputs.leaves
    found = annotations.matching(pattern, label)
    weights = {leaves[index].name: annotations.values[index] for index in found}
    dims = _expert_dims(annotations.lineage, weights, label)
    for index in found:
        if (dim := dims.get(leaves[index].name)) is not None:
            annotations.split(index, dim, axes, label, Annotator.STRATEGY)
            for axis in (axis for axis in axes if annotations.sizes[axis] > 1):
                annotations.experts.setdefault(axis, {})[annotations.values[index]] = dim
