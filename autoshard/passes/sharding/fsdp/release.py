"""Takes weights out of remat's barriers.

FSDP puts its own barrier before each gather. Left behind remat's as well, a weight could not be
prefetched or kept, since that barrier waits for the layer's cotangent.
"""

from collections.abc import Collection

from autoshard.ir.graph import Graph, Value
from autoshard.passes.compilation import Compilation


def _released(graph: Graph, weights: Collection[Value], stay_listed: bool = False) -> Graph:
    """Makes the users of the weights behind a barrier read those in front of it.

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
            passed = [i for i, value in enumerate(op.region_operands) if value in weights]
            regions = (_released(r, {r.inputs[i] for i in passed}) for r in op.regions)
            op = op.rewired(op.inputs, regions=tuple(regions))
        elif op.attributes.of_remat:
            pairs = dict(zip(op.outputs, op.inputs, strict=True))
            held = {after: before for after, before in pairs.items() if before not in weights}
            same |= {after: before for after, before in pairs.items() if after not in held}
            if not stay_listed:
                op = op.rewired(tuple(held.values()), tuple(held))
        ops.append(op)
    return Graph(graph.inputs, tuple(ops), tuple(same.get(value, value) for value in graph.outputs))


def release_weights(step: Compilation) -> None:
    """Lets weights bypass remat's barriers. Its activations still keep the recomputation apart.

    Input: the whole graph, and `step.inputs.weights`.
    Output: the same graph, with fewer operands in its barriers.
    Example: `x2, w2 = barrier(x, w); x2 @ w2` becomes `x2 = barrier(x); x2 @ w`.
    """
    weights = {step.graph.inputs[index] for index in step.inputs.weights}
    step.graph = _released(step.graph, weights, stay_listed=step.request.pipeline is not None)
