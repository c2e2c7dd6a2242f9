"""Takes weights out of remat's barriers.

FSDP puts its own barrier before each gather. Left behind remat's as well, a weight could not be
prefetched or kept, since that barrier waits for the layer's cotangent.
"""

from collections.abc import Collection

from autoshard.ir.graph import Graph, Value


def release_weights(graph: Graph, weights: Collection[Value], stay_listed: bool = False) -> Graph:
    """The recomputation stays apart from the forward pass, since its activations are still held.

    Args:
        stay_listed: Whether barriers keep the weights as unused operands, from which a pipeline
            tells which stages a remat spans.
    """
    same: dict[Value, Value] = {}
    ops = []
    for op in graph.ops:
        if any(value in same for value in op.inputs):
            op = op.rewired(tuple(same.get(value, value) for value in op.inputs))
        if op.name in ("scan", "while", "cond"):
            passed = op.inputs[op.name == "cond" :]
            regions = (
                release_weights(
                    r, {new for new, old in zip(r.inputs, passed, strict=True) if old in weights}
                )
                for r in op.regions
            )
            op = op.rewired(op.inputs, regions=tuple(regions))
        elif op.params.get("of_remat"):
            pairs = dict(zip(op.outputs, op.inputs, strict=True))
            held = {after: before for after, before in pairs.items() if before not in weights}
            same |= {after: before for after, before in pairs.items() if after not in held}
            if not stay_listed:
                op = op.rewired(tuple(held.values()), tuple(held))
        ops.append(op)
    return Graph(graph.inputs, tuple(ops), tuple(same.get(value, value) for value in graph.outputs))
