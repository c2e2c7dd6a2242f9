"""Finds the work that needs weights whole, and the way of a weight's shard up to its gather."""

from collections.abc import Collection, Iterator

from autoshard.ir.graph import Value
from autoshard.ir.operations import CAST, RESHAPES, Intrinsic
from autoshard.passes.analysis.dimensions import walk
from autoshard.passes.analysis.flow import Flow, Node, NodeKind
from autoshard.passes.compilation import Compilation
from autoshard.passes.sharding.experts.guide import work_on_weights

_CUTS = frozenset({"slice", "dynamic_slice", "unstack", "squeeze", Intrinsic.TAKE, Intrinsic.TURN})


def per_example_nodes(step: Compilation) -> set[Node]:
    """The operations that the data axes split by examples, and not just by experts."""
    lineage, experts = step.lineage, step.annotations.experts
    data_axes = (*step.batch_axes, *step.request.context_axes)
    stacks = {value: dim for dims in experts.values() for value, dim in dims.items()}
    on_weights = work_on_weights(lineage, stacks) if stacks else ()

    def is_per_example(node: Node) -> bool:
        axes = [axis for held in step.splits[node] for axis in held]
        if node.op and node.op.origin.manual:
            if lineage.from_data.isdisjoint(node.inputs):
                return False
            axes += node.op.origin.manual
        return any(a in data_axes and not (a in experts and node in on_weights) for a in axes)

    return {node for node in step.flow.nodes if node.kind is NodeKind.OP and is_per_example(node)}


def _passes_shards(flow: Flow, node: Node, index: int) -> bool:
    """Whether a node is better done on a weight's shard, before the gather."""
    if node.kind is not NodeKind.OP:
        return node.kind is not NodeKind.INPUT and bool(node.outputs)

    operand, result = node.inputs[0], node.outputs[0] if node.outputs else None
    if index or result is None:
        return False
    if node.name in _CUTS:
        return True
    if node.name == CAST and result.nbytes <= operand.nbytes:
        return True
    # What a scan saves for the backward pass is stacked, so it had better be a shard.
    is_saved = any(user.kind is NodeKind.STACKED for user, _ in flow.consumers.get(result, ()))
    return is_saved and node.name in (*RESHAPES, CAST) and result.size == operand.size


def shard_path(flow: Flow, weight: Value, ends: Collection[Node] = ()) -> Iterator[Node]:
    """The nodes that a weight's shard can pass through on its way to being gathered."""
    pending, seen = [weight], set()
    while pending:
        for node, index in flow.consumers.get(pending.pop(), ()):
            if node not in seen and node not in ends and _passes_shards(flow, node, index):
                seen.add(node)
                yield node
                pending += node.outputs


def surviving_dims(flow: Flow, weight: Value, path: Collection[Node]) -> list[int]:
    """The dimensions that no scan or slice on the path cuts, as a stack of layers is cut."""
    dims = [dim for dim, length in enumerate(weight.shape) if length > 1]
    visits = (v for v in walk(flow, weight, dims, lambda v: v.node in path) if v.node in path)
    cut = {dim for visit in visits for dim in visit.dims if dim not in visit.factors}
    return [dim for dim in dims if dim not in cut]
