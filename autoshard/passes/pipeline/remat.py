"""Drops a remat that spans several chunks.

Its recomputation would run forwards through the stages while the backward pass runs the other way.
Without the barrier, the partitioner merges that recomputation with the forward pass.
"""

from collections.abc import Collection

from autoshard.ir.graph import Graph, Op, substitute
from autoshard.ir.origin import Origin
from autoshard.passes.pipeline.chunks import Chunks


class WideRemat(Exception):
    """Asks for the step to be partitioned again, without these remats."""

    def __init__(self, origins: Collection[Origin]) -> None:
        sources = ", ".join(sorted({origin.source for origin in origins}))
        super().__init__(
            f"The remat at {sources} spans stages and is ignored: put it around each layer"
        )
        self._origins = origins

    def removed_from(self, graph: Graph) -> Graph:
        wide = {op for op in graph.ops if op.params.get("of_remat") and op.origin in self._origins}
        same = {new: old for op in wide for new, old in zip(op.outputs, op.inputs, strict=True)}
        kept = tuple(op for op in graph.ops if op not in wide)
        return substitute(Graph(graph.inputs, kept, graph.outputs), same)


def check_remats(graph: Graph, chunks: Chunks) -> None:
    def is_wide(barrier: Op) -> bool:
        weights = (w for value in barrier.inputs for w in chunks.weights_read.get(value, ()))
        used = [chunks.users[weight] for weight in weights if chunks.users[weight]]
        return bool(used) and not set.intersection(*used)

    if wide := {op.origin for op in graph.ops if op.params.get("of_remat") and is_wide(op)}:
        raise WideRemat(wide)
