"""Opens the conds and short scans that would otherwise have to run on a single stage."""

from collections.abc import Collection

from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.origin import Phase
from autoshard.passes.microbatch.unroll import can_unroll, is_derivative, unroll
from autoshard.passes.pipeline.shapes import weight_sources

_MOST_ITERATIONS = 8
_MOST_FOR_ONE_CHUNK = 1.2
"""How much of the weights one operation may read, as a multiple of a chunk's even share."""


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
    """Turns the conds in an update, such as `optax.apply_if_finite`'s, into selects."""
    while conds := _conds_in_update(graph):
        graph = unroll(graph, conds)
    return graph


def _wrappers(graph: Graph, weights: Collection[int], chunks: int) -> list[Op]:
    """The forward conds and short scans around more of the model than a chunk should run."""
    sources = weight_sources(graph, weights)
    reads = {
        op: {sources[value] for value in op.inputs if value in sources}
        for op in graph.ops
        if op.origin.phase is not Phase.BACKWARD and (op.regions or op.name == "dot_general")
    }
    total = sum(graph.inputs[index].nbytes for index in set().union(*reads.values()))
    found = []
    for op in (op for op in reads if op.regions and can_unroll(op)):
        whole = op.inputs
        if op.name == "scan":
            whole = op.inputs[: op.params["constants"]] * (op.params["length"] <= _MOST_ITERATIONS)
        inside = [graph.inputs[i] for i in {sources[value] for value in whole if value in sources}]
        places = sum(max(len(value.shape) - 1, 0) for value in inside)
        size = sum(value.nbytes for value in inside)
        if places > 1 and size * chunks > _MOST_FOR_ONE_CHUNK * total:
            found.append(op)
    return found


def open_model_wrappers(
    graph: Graph, weights: Collection[int], chunks: int
) -> tuple[Graph, list[str]]:
    """The graph with room for cuts inside such wrappers, and notes for the plan."""
    notes = []
    while wrappers := _wrappers(graph, weights, chunks):
        for op in wrappers:
            outcome = "is unrolled" if op.name == "scan" else "runs every branch"
            notes.append(f"The {op.name} at {op.origin.source} {outcome}, since it spans stages")
        loops = (op for op in graph.ops if op.regions and can_unroll(op))
        derived = [op for op in loops if any(is_derivative(op, wrapper) for wrapper in wrappers)]
        graph = unroll(graph, {*wrappers, *derived})
    return graph, list(dict.fromkeys(notes))
