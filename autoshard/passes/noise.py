"""Finds noise that stands for a batch of its own, as a generator's latents do."""

import math

from autoshard.ir.flops import PRODUCTS
from autoshard.ir.graph import Value
from autoshard.passes.flow import Flow, Node


def _is_uniform(flow: Flow, value: Value) -> bool:
    if math.prod(value.shape) == 1:
        return True
    node = flow.producers[value]
    is_broadcast = node.op is not None and node.op.name == "broadcast_in_dim"
    return is_broadcast and _is_uniform(flow, node.operands[0])


def _feeds_rows(flow: Flow, bits: Value) -> bool:
    """Whether the bits, shaped by scalars alone, become the rows of a product."""
    pending, noise = [bits], {bits}
    while pending:
        for node, index in flow.consumers.get(pending.pop(), ()):
            factors = node.rule.operands[index][0]
            if node.op is None or not factors or factors[0] in node.rule.reductions:
                continue
            if node.op.name in PRODUCTS:
                return True
            if all(value in noise or _is_uniform(flow, value) for value in node.operands):
                kept = zip(node.results, node.rule.results, strict=True)
                new = [
                    v for v, dims in kept if v not in noise and dims and dims[0][:1] == factors[:1]
                ]
                noise.update(new)
                pending += new
    return False


def noise_batches(flow: Flow, rows: int) -> list[Node]:
    """Nothing links these to the real batch, so what they feed would run whole on each device."""
    return [
        node
        for node in flow.nodes
        if node.op is not None
        and node.op.name == "random_bits"
        and node.results[0].shape[:1] == (rows,)
        and _feeds_rows(flow, node.results[0])
    ]
