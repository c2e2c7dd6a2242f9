"""Opens the conds in an update, such as `optax.apply_if_finite`'s, into selects.

One cond over all the parameters would have to run on a single stage.
"""

from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.origin import Phase
from autoshard.passes.microbatch.unroll import can_unroll, unroll


def _conds_in_update(graph: Graph) -> set[Op]:
    gradients: set[Value] = set()
    conds = set()
    for op in graph.ops:
        if op.origin.phase is Phase.BACKWARD or not gradients.isdisjoint(op.inputs):
            gradients.update(op.outputs)
            if op.name == "cond" and op.origin.phase is Phase.OUTSIDE and can_unroll(op):
                conds.add(op)
    return conds


def open_update_branches(graph: Graph) -> Graph:
    while conds := _conds_in_update(graph):
        graph = unroll(graph, conds)
    return graph
