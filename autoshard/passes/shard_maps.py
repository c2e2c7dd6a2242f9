"""Opens the user's shard_maps, so that time and the axes that they leave open pass through.

The body's operations join the graph around it, between edges that cost nothing. Their origins
name the shard_map's axes, which propagation keeps off them.
"""

import dataclasses

from autoshard.ir.graph import Graph, Op, substitute, without_dead_ops
from autoshard.rules.callbacks import CALLBACKS
from autoshard.rules.manual import ENTER, LEAVE


def _opened(op: Op) -> list[Op]:
    (body,) = op.regions
    origin = dataclasses.replace(op.origin, manual=op.params["manual"])
    entering = [
        Op(ENTER, (outside,), (inside,), {"dims": constraint.dims}, origin)
        for outside, inside, constraint in zip(
            op.inputs, body.inputs, op.params["takes"], strict=True
        )
    ]
    leaving = [
        Op(LEAVE, (inside,), (outside,), {"dims": constraint.dims}, origin)
        for inside, outside, constraint in zip(
            body.outputs, op.outputs, op.params["gives"], strict=True
        )
    ]
    # A literal has no shards, and analyses know it for what it is.
    literals = {
        edge.outputs[0]: edge.inputs[0] for edge in entering if edge.inputs[0].literal is not None
    }
    return [*entering, *substitute(Graph((), (*body.ops, *leaving), ()), literals).ops]


def open_shard_maps(graph: Graph) -> Graph:
    """One that calls the host stays closed, since each device makes those calls for itself."""
    if not any(op.name == "shard_map" for op in graph.walk()):
        return graph
    ops: list[Op] = []
    for op in graph.ops:
        if op.name != "shard_map":
            ops.append(op.rewired(op.inputs, regions=tuple(map(open_shard_maps, op.regions))))
        elif op.effectful or any(inner.name in CALLBACKS for inner in op.regions[0].walk()):
            ops.append(op)
        else:
            ops += _opened(op)
    return without_dead_ops(Graph(graph.inputs, tuple(ops), graph.outputs))
