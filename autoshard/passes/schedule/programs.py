"""Applies one of FSDP's rewrites to each program that may hold its collectives."""

from collections.abc import Callable

from autoshard.ir.graph import Graph
from autoshard.passes.compilation import Compilation
from autoshard.passes.schedule.buckets import Bucketing, fusion_limit
from autoshard.passes.sharding.fsdp.state import ShardedState


def rewrite_programs(
    step: Compilation, rewrite: Callable[[Graph, ShardedState, Bucketing], Graph]
) -> None:
    """Rewrites each program, regions first, but for a pipeline's tasks, which gather nothing."""
    sharding, target = step.sharding, step.target
    assert sharding is not None
    limit = fusion_limit(sharding.strategy.fuse, target.platform, target.processes)
    bucketing = Bucketing(step.mesh_sizes, limit, sharding.strategy.reduce_dtype)

    def throughout(graph: Graph) -> Graph:
        graph = graph.with_ops(op.map_regions(throughout) for op in graph.ops)
        return rewrite(graph, sharding, bucketing)

    if step.staged is None:
        step.local = throughout(step.local)
    else:
        for program in (program for program in step.staged.programs if program.work is None):
            program.graph = throughout(program.graph)
