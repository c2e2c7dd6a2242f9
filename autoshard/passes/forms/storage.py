"""Finds the nodes that work on state as it is stored, whatever forms the model needs it in."""

from autoshard.ir.operations import CAST
from autoshard.passes.analysis.flow import Node, NodeKind
from autoshard.passes.compilation import Compilation

_CUTS = frozenset({"slice", "dynamic_slice", "unstack", "squeeze", "copy"})


def _passes_storage(step: Compilation, node: Node) -> bool:
    """Whether a weight had better stay as it is stored through this node, and change form later."""
    if node.constraint is not None:
        return node.constraint.fits(node.inputs[0].shape, step.sizes)
    if node.name == CAST:
        return node.outputs[0].nbytes <= node.inputs[0].nbytes
    is_link = node.kind in (NodeKind.LINK, NodeKind.SLICED, NodeKind.STACKED)
    return (is_link and len(node.inputs) == 1) or (node.kind is NodeKind.OP and node.name in _CUTS)


def _passes_gradient(node: Node) -> bool:
    if node.kind is NodeKind.STACKED:
        return True
    is_plain = len(node.inputs) == 1 and not node.rule.reductions and node.name != "reshape"
    return is_plain and node.outputs[0].size == node.inputs[0].size


def state_nodes(step: Compilation, with_weights: bool) -> set[Node]:
    """The update, the nodes that only hand it gradients, and those that only hand out weights."""
    flow, found = step.flow, set(step.lineage.gradients.updates)
    ends = {*flow.nodes[: len(step.graph.inputs)], *flow.outputs.values()}
    for node in reversed(flow.body):
        users = {user for value in node.outputs for user, _ in flow.consumers.get(value, ())}
        if not users or node.constraint is not None:
            continue
        if step.lineage.from_data.isdisjoint(node.inputs):  # Like weight decay.
            if all(user in found or user in ends for user in users):
                found.add(node)
        elif found >= users and _passes_gradient(node):
            found.add(node)
    stored = {step.graph.inputs[index] for index in step.inputs.model} if with_weights else set()
    for node in flow.body:
        is_renewed = node.kind is NodeKind.CARRY and flow.producers.get(node.inputs[1]) in found
        if is_renewed or (node.inputs and node.inputs[0] in stored and _passes_storage(step, node)):
            found.add(node)
            stored.update(node.outputs)
    return found
