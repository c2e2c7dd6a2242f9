"""Opens the conds and short scans that would otherwise have to run on a single stage."""

import math
from collections.abc import Collection

from autoshard.ir.graph import Graph, Op
from autoshard.ir.origin import Phase
from autoshard.passes.analysis.dependence import Gradients
from autoshard.passes.analysis.inputs import weight_sources
from autoshard.passes.compilation import Compilation
from autoshard.passes.microbatch.unroll import can_unroll, is_derivative, unroll
from autoshard.passes.pipeline.options import chunks_for_each_stage
from autoshard.passes.pipeline.shapes import named_weights

# Both are guesses.
_MOST_ITERATIONS = 8
_MOST_FOR_ONE_CHUNK = 1.2
"""How much of the weights one operation may read, as a multiple of a chunk's even share."""


def open_update_branches(graph: Graph) -> Graph:
    """Turns the conds in an update into selects, so that each stage can update its own weights.

    Input: the whole graph.
    Output: the same, with no cond that reads a gradient.
    Example: `cond(is_finite, w - g, w)` becomes `select_n(is_finite, w, w - g)`.
    """
    while conds := {
        op for op in Gradients(graph.ops).updates if op.name == "cond" and can_unroll(op)
    }:
        graph = unroll(graph, conds)
    return graph


def _wrappers(graph: Graph, weights: Collection[int], chunks: int) -> list[Op]:
    """The forward conds and short scans around more of the model than a chunk should run."""
    sources = weight_sources(graph, weights)
    reads = {
        op: {sources[value] for value in op.inputs if value in sources}
        for op in graph.ops
        if op.phase is not Phase.BACKWARD and (op.regions or op.name == "dot_general")
    }
    total = sum(graph.inputs[index].nbytes for index in set().union(*reads.values()))
    found = []
    for op in (op for op in reads if op.regions and can_unroll(op)):
        if op.name == "scan" and op.params["length"] > _MOST_ITERATIONS:
            continue
        whole = op.inputs[: op.params["constants"]] if op.name == "scan" else op.inputs
        inside = [graph.inputs[i] for i in {sources[value] for value in whole if value in sources}]
        layers = sum(max(len(value.shape) - 1, 0) for value in inside)
        size = sum(value.nbytes for value in inside)
        if layers > 1 and size * chunks > _MOST_FOR_ONE_CHUNK * total:
            found.append(op)
    return found


def open_model_wrappers(step: Compilation) -> None:
    """Writes out the conds and short scans that hold more of the model than a chunk should.

    Input: the whole graph.
    Output: the same, with room for cuts inside what they held, and a note on each.
    Example: a scan that applies the whole model twice becomes the model, twice.
    """
    assert step.request.pipeline is not None
    stages = math.prod(step.stage_sizes.values())
    chunks = stages * chunks_for_each_stage(step.request.pipeline, stages)
    while wrappers := _wrappers(step.graph, named_weights(step.inputs), chunks):
        for op in wrappers:
            outcome = "is unrolled" if op.name == "scan" else "runs every branch"
            step.notes.append(
                f"The {op.name} at {op.origin.source} {outcome}, since it spans stages"
            )
        loops = (op for op in step.graph.ops if op.regions and can_unroll(op))
        derived = [op for op in loops if any(is_derivative(op, wrapper) for wrapper in wrappers)]
        step.graph = unroll(step.graph, {*wrappers, *derived})
