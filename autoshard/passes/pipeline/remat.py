"""Drops a remat that spans several chunks.

Its recomputation would run forwards through the stages while the backward pass runs the other way.
So it moves to the forward pass, and merges with it.
"""

import dataclasses
from collections.abc import Collection, Hashable

from autoshard.ir.flops import PRODUCTS
from autoshard.ir.graph import Graph, Op, Value, substitute
from autoshard.ir.origin import Origin, Phase
from autoshard.passes.merging import merge_into_earlier
from autoshard.passes.microbatch.recomputed import is_recomputation
from autoshard.passes.pipeline.chunks import Chunks, differentiates_a_gradient


def _identity(origin: Origin) -> Hashable:
    """The same for a barrier and for its copies in an unrolled scan."""
    return id(origin.traceback), id(origin.name_stack), id(origin.caller)


def _in_forward_pass(op: Op) -> Op:
    regions = (Graph(r.inputs, tuple(map(_in_forward_pass, r.ops)), r.outputs) for r in op.regions)
    origin = dataclasses.replace(op.origin, phase=Phase.FORWARD)
    return dataclasses.replace(op, origin=origin, regions=tuple(regions))


def _is_rerun_by_hand(op: Op) -> bool:
    """Whether it is the forward half of a `jax.vjp` that a custom_vjp's backward pass calls."""
    stack = op.origin.derivatives if op.origin.phase is Phase.BACKWARD else []
    return stack[:1] == ["transpose"] and stack[-2:] == ["jvp", "jvp"]


def _repeats_forward_pass(op: Op) -> bool:
    return is_recomputation(op) or _is_rerun_by_hand(op)


def merge_reruns(graph: Graph) -> Graph:
    """Such a rerun has no barrier, so XLA would merge it with the forward pass on one device."""
    reruns = any(map(_is_rerun_by_hand, graph.ops))
    is_first_order = reruns and not differentiates_a_gradient(graph.ops)
    return _recomputing_early(graph) if is_first_order else graph


def _recomputing_early(graph: Graph) -> Graph:
    """Merges the recomputation that no longer waits for the backward pass with the forward one.

    Layers that don't merge become a second run of the model. Small steps stay where they are.
    """
    waiting: set[Value] = set()
    free = set()
    for op in graph.ops:
        if (
            waiting.isdisjoint(op.inputs)
            and _repeats_forward_pass(op)
            and not op.params.get("of_remat")
        ):
            free.add(op)
        elif op.origin.phase is Phase.BACKWARD or not waiting.isdisjoint(op.inputs):
            waiting.update(op.outputs)
    recomputed = {value for op in free for value in op.outputs}
    graph = merge_into_earlier(graph, free)
    ops, needed = [], set[Value]()
    for op in reversed(graph.ops):
        is_layer = bool(op.regions) or op.name in PRODUCTS
        if not recomputed.isdisjoint(op.outputs) and (is_layer or needed.intersection(op.outputs)):
            op = _in_forward_pass(op)
        if op.origin.phase is Phase.FORWARD:
            needed.update(op.inputs)
        ops.append(op)
    return Graph(graph.inputs, tuple(reversed(ops)), graph.outputs)


class WideRemat(Exception):
    """Asks for the step to be partitioned again, without these remats."""

    def __init__(self, origins: Collection[Origin]) -> None:
        sources = ", ".join(sorted({origin.source for origin in origins}))
        super().__init__(
            f"The remat at {sources} spans stages and is ignored: put it around each layer"
        )
        self._origins = {_identity(origin): origin for origin in origins}

    def _without_barriers(self, graph: Graph) -> Graph:
        ops, same = [], dict[Value, Value]()
        for op in graph.ops:
            if op.params.get("of_remat") and _identity(op.origin) in self._origins:
                same.update(zip(op.outputs, (same.get(v, v) for v in op.inputs), strict=True))
            else:
                regions = tuple(map(self._without_barriers, op.regions))
                ops.append(op.rewired(op.inputs, regions=regions))
        return substitute(Graph(graph.inputs, tuple(ops), graph.outputs), same)

    def removed_from(self, graph: Graph) -> Graph:
        return _recomputing_early(self._without_barriers(graph))


def check_remats(graph: Graph, chunks: Chunks) -> None:
    def is_wide(barrier: Op) -> bool:
        weights = (w for value in barrier.inputs for w in chunks.weights_read.get(value, ()))
        used = [chunks.users[weight] for weight in weights if chunks.users[weight]]
        return bool(used) and not set.intersection(*used)

    if wide := {op.origin for op in graph.ops if op.params.get("of_remat") and is_wide(op)}:
        raise WideRemat(wide)
