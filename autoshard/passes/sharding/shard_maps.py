"""Opens the user's shard_maps, so that time and the axes that they leave open pass through.

The body's operations join the graph around it, between edges that cost nothing. Their origins
name the shard_map's axes, which propagation keeps off them.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from autoshard.ir.graph import Graph, Op
from autoshard.ir.rewriting import substitute, without_dead_ops
from autoshard.passes.analysis.flow import NodeKind
from autoshard.passes.compilation import Compilation
from autoshard.rules.callbacks import CALLBACKS
from autoshard.rules.manual import EDGES, ENTER, LEAVE


def _opened(op: Op) -> list[Op]:
    (body,) = op.regions
    origin = dataclasses.replace(op.origin, manual=op.params["manual"])

    def edges(name: str, *sides: Sequence[Any]) -> list[Op]:
        triples = zip(*sides, strict=True)
        return [Op(name, (old,), (new,), {"dims": spec.dims}, origin) for old, new, spec in triples]

    entering = edges(ENTER, op.inputs, body.inputs, op.params["takes"])
    leaving = edges(LEAVE, body.outputs, op.outputs, op.params["gives"])
    # A literal has no shards, and analyses know it for what it is.
    literals = {
        edge.outputs[0]: edge.inputs[0] for edge in entering if edge.inputs[0].literal is not None
    }
    return [*entering, *substitute(Graph((), (*body.ops, *leaving), ()), literals).ops]


def open_shard_maps(graph: Graph) -> Graph:
    """Inlines each shard_map. One that calls the host stays, since each device calls for itself.

    Input: a graph with `shard_map` operations.
    Output: their bodies in their place, between edges.
    Example: `y = shard_map(x) {sin}` becomes `leave_shard_map(sin(enter_shard_map(x)))`.
    """
    if not any(op.name == "shard_map" for op in graph.walk()):
        return graph
    ops: list[Op] = []
    for op in graph.ops:
        if op.name != "shard_map":
            ops.append(op.map_regions(open_shard_maps))
        elif op.effectful or any(inner.name in CALLBACKS for inner in op.regions[0].walk()):
            ops.append(op)
        else:
            ops += _opened(op)
    return without_dead_ops(graph.with_ops(ops))


def order_axes_as_shard_maps(step: Compilation) -> None:
    """Where a shard_map's axes share a dimension with others, puts them first around it too.

    Its residuals are stacked over all of its axes. Reordering those around time would gather time.

    Input: `step.splits`.
    Output: the same axes on each factor, perhaps in another order.
    Example: beside an edge that has `[tp*dp]`, a node with `[dp*tp]` gets `[tp*dp]`.
    """
    flow, splits = step.flow, step.splits
    edges = [node for node in flow.nodes if node.name in EDGES]
    pending, settled = list(edges), set(edges)
    while pending:
        node = pending.pop()
        placements = [p for side in node.rule.placements(splits[node]) for p in side]
        for value, placement in zip((*node.inputs, *node.outputs), placements, strict=True):
            orders = {frozenset(axes): axes for axes in placement.dims if len(axes) > 1}
            if not orders:
                continue
            for other in (flow.producers[value], *(n for n, _ in flow.consumers.get(value, ()))):
                split = tuple(orders.get(frozenset(axes), axes) for axes in splits[other])
                is_free = other not in settled and other.kind is not NodeKind.INPUT
                if is_free and not other.constraint and split != splits[other]:
                    splits[other] = split
                    settled.add(other)
                    pending.append(other)
