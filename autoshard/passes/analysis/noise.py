"""Finds noise that stands for a batch of its own, as a generator's latents do."""

from autoshard.ir.graph import Value
from autoshard.passes.analysis.dimensions import Visit, walk
from autoshard.passes.analysis.flow import Flow, Node
from autoshard.passes.analysis.lineage import is_product


def _is_uniform(flow: Flow, value: Value) -> bool:
    if value.size == 1:
        return True
    node = flow.producers[value]
    is_broadcast = node.name == "broadcast_in_dim"
    return is_broadcast and _is_uniform(flow, node.inputs[0])


def _feeds_rows(flow: Flow, bits: Value) -> bool:
    """Whether the bits, shaped by scalars alone, become the rows of a product."""
    noise = {bits}

    def keeps_rows(visit: Visit) -> bool:
        is_kept = 0 in visit.factors and visit.factors[0] not in visit.node.rule.reductions
        return is_kept and visit.dims[0] == 0

    def is_noise(visit: Visit) -> bool:
        inputs = visit.node.inputs
        if found := keeps_rows(visit) and all(v in noise or _is_uniform(flow, v) for v in inputs):
            noise.update(visit.node.outputs)
        return found

    return any(keeps_rows(v) and is_product(v.node) for v in walk(flow, bits, [0], is_noise))


def noise_batches(flow: Flow, rows: int) -> list[Node]:
    """The draws of such noise. Nothing links them to the batch, so their work would run whole."""
    return [
        node
        for node in flow.nodes
        if node.op is not None
        and node.op.name == "random_bits"
        and node.outputs[0].shape[:1] == (rows,)
        and _feeds_rows(flow, node.outputs[0])
    ]
