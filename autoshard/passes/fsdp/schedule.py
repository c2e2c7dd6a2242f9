"""Applies FSDP's ordering and fusion to a per-device program and to each of its regions."""

from collections.abc import Sequence

from autoshard.ir.graph import Graph, without_dead_ops
from autoshard.passes.fsdp.buckets import Bucketing
from autoshard.passes.fsdp.gather_late import gather_late
from autoshard.passes.fsdp.reduce_early import reduce_early
from autoshard.passes.fsdp.storage import Sharding


def schedule(
    graph: Graph, sharding: Sharding, bucketing: Bucketing, batch_axes: Sequence[str]
) -> Graph:
    ops = tuple(
        op.rewired(
            op.inputs,
            regions=tuple(schedule(r, sharding, bucketing, batch_axes) for r in op.regions),
        )
        if op.regions
        else op
        for op in graph.ops
    )
    graph = reduce_early(Graph(graph.inputs, ops, graph.outputs), sharding, bucketing, batch_axes)
    return without_dead_ops(gather_late(graph, sharding, bucketing))
