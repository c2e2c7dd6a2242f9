"""Opens the user's shard_maps, so that time and the axes that they leave open pass through.

The body's operations join the graph around it, between edges that cost nothing. Their origins
name the shard_map's axes, which propagation keeps off them.
"""

import dataclasses

from autoshard.ir.graph import Graph, Op, substitute, without_dead_ops
from autoshard.passes.flow import Flow, Kind
from autoshard.passes.propagate import Splits
from autoshard.rules.callbacks import CALLBACKS
from autoshard.rules.manual import EDGES, ENTER, LEAVE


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


def follow_edges_order(flow: Flow, splits: Splits) -> None:
    """Where a shard_map's axes share a dimension with others, puts them first around it too.

    Its residuals are stacked over all of its axes. Reordering those around time would gather time.
    """
    edges = [node for node in flow.nodes if node.op is not None and node.op.name in EDGES]
    pending, settled = list(edges), set(edges)
    while pending:
        node = pending.pop()
        placements = [p for side in node.rule.placements(splits[node]) for p in side]
        for value, placement in zip((*node.operands, *node.results), placements, strict=True):
            orders = {frozenset(axes): axes for axes in placement.dims if len(axes) > 1}
            if not orders:
                continue
            for other in (flow.producers[value], *(n for n, _ in flow.consumers.get(value, ()))):
                split = tuple(orders.get(frozenset(axes), axes) for axes in splits[other])
                is_free = other not in settled and other.kind is not Kind.INPUT
                if is_free and not other.constraint and split != splits[other]:
                    splits[other] = split
                    settled.add(other)
                    pending.append(other)
