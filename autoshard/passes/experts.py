"""`ExpertParallel`: finds the experts' dimension, and brings tokens to the experts.

The axis splits the batch too. The nodes that apply experts are decided first, so the batch's split
cannot enter them, and the change between the two is the dispatch or the combine.
"""

from collections.abc import Iterator, Mapping

from autoshard.errors import ShardingError
from autoshard.ir.graph import Value
from autoshard.passes.flow import Node
from autoshard.passes.lineage import Lineage, is_lookup, is_product, is_split_by_hand, major_factor
from autoshard.passes.propagate import Guide, Splits

_STACK_OF_MATRICES = 3


def _first_uncut_dim(lineage: Lineage, weight: Value) -> int | None:
    """The first dimension that no loop over layers has taken off where the weight is applied."""
    uses = [
        visit
        for visit in lineage.visits(weight, 1, lineage.forward)
        if visit.meets_data or is_split_by_hand(visit.node)
    ]
    return min((min(use.factors, default=0) for use in uses), default=None)


def expert_dims(lineage: Lineage, weights: Mapping[str, Value], label: str) -> dict[str, int]:
    """Where each weight counts its experts. Copies that the model doesn't read are left out."""
    first = {name: _first_uncut_dim(lineage, value) for name, value in weights.items()}
    uncut = {name: dim for name, dim in first.items() if dim is not None and weights[name].shape}
    if not uncut:
        return {}
    rank = max(len(weights[name].shape) for name in uncut)
    if rank < _STACK_OF_MATRICES:
        name = max(uncut, key=lambda name: len(weights[name].shape))
        raise ShardingError(
            f"{label} covers no stack of experts: {name} has shape {weights[name].shape}. Keep "
            "each layer's experts in arrays of shape (experts, in, out), as vmap makes them."
        )
    dims = {
        name: min(dim, rank - _STACK_OF_MATRICES)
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


def guide_to_experts(lineage: Lineage, dims: Mapping[Value, int], devices: int) -> Guide:
    """A lookup of each token's own copy of a weight is left to choose by cost."""
    guide, stacks = Guide(), set()
    for weight, dim in dims.items():
        maker = lineage.flow.producers[weight]
        guide.factors[maker] = major_factor(maker.rule.results[0], dim)
        for node, index, factors, _ in lineage.visits(weight, devices):
            if dim in factors and not is_lookup(node):
                guide.factors[node] = factors[dim]
                stacks.add(tuple(sorted(node.operands[index].shape)))
        for node, factor, is_sum in lineage.gradient_path(weight, dim):
            if is_sum and is_product(node):
                guide.factors[node] = factor
    for node in lineage.flow.nodes:
        # The gradient of a ragged product's weights: no operand has their leading dimension.
        is_ragged = node.op is not None and node.op.name == "ragged_dot_general"
        if is_ragged and tuple(sorted(node.results[0].shape)) in stacks:
            guide.factors.setdefault(node, major_factor(node.rule.results[0], 0))
    return guide


def work_on_weights(lineage: Lineage, dims: Mapping[Value, int]) -> set[Node]:
    """The nodes that the expert axis may split though they hold no examples."""
    return {
        node
        for node in lineage.flow.nodes
        if lineage.is_update(node) or lineage.from_data.isdisjoint(node.operands)
    } | {
        node
        for weight, dim in dims.items()
        for node, _, is_sum in lineage.gradient_path(weight, dim)
        if not is_sum
    }


def gathering_sources(
    lineage: Lineage, dims: Mapping[Value, int], splits: Splits, axis: str
) -> Iterator[str]:
    """The lines that pick experts out of their stack, and so need it whole."""
    for weight, dim in dims.items():
        for node, index, factors, _ in lineage.visits(weight, 1, lineage.forward):
            is_split = dim in factors and axis in splits[node][factors[dim]]
            if not is_split and node.op is not None:
                if len(node.operands[index].shape) >= _STACK_OF_MATRICES:
                    yield node.op.origin.source
                break
