"""Drops a remat that spans several chunks.

Its recomputation would run forwards through the stages while the backward pass runs the other way.
So it moves to the forward pass, and merges with it.
"""

import dataclasses
from collections.abc import Collection, Hashable

from autoshard.ir.flops import PRODUCTS
from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.origin import Origin, Phase
from autoshard.ir.rewriting import substitute
from autoshard.passes.analysis.dependence import Gradients
from autoshard.passes.compilation import Compilation
from autoshard.passes.microbatch.recomputed import is_recomputation
from autoshard.passes.pipeline.chunks import differentiates_a_gradient
from autoshard.passes.pipeline.merging import merge_into_earlier


def _identity(origin: Origin) -> Hashable:
    """The same for a barrier and for its copies in an unrolled scan."""
    return id(origin.traceback), id(origin.name_stack), id(origin.caller)


def _in_forward_pass(op: Op) -> Op:
    op = op.map_regions(lambda region: region.with_ops(map(_in_forward_pass, region.ops)))
    return dataclasses.replace(op, origin=dataclasses.replace(op.origin, phase=Phase.FORWARD))


def _is_rerun_by_hand(op: Op) -> bool:
    """Whether it is the forward half of a `jax.vjp` that a custom_vjp's backward pass calls."""
    stack = op.origin.derivatives if op.phase is Phase.BACKWARD else []
    return stack[:1] == ["transpose"] and stack[-2:] == ["jvp", "jvp"]


def _repeats_forward_pass(op: Op) -> bool:
    return is_recomputation(op) or _is_rerun_by_hand(op)


def merge_reruns(graph: Graph) -> Graph:
    """Merges a custom_vjp's own rerun of the forward pass with that pass.

    It has no barrier, so XLA would merge the two on one device as well.

    Input: the whole graph.
    Output: the same, with the backward pass reading the forward pass's values.
    Example: with `jax.vjp(model, w)` in the backward rule, the second `x @ w` goes.
    """
    reruns = any(map(_is_rerun_by_hand, graph.ops))
    is_first_order = reruns and not differentiates_a_gradient(graph.ops)
    return _recomputing_early(graph) if is_first_order else graph


def _recomputing_early(graph: Graph) -> Graph:
    """Merges the recomputation that no longer waits for the backward pass with the forward one.

    Layers that don't merge become a second run of the model. Small steps stay where they are.
    """

    def need_not_wait(op: Op, gradients: set[Value]) -> bool:
        is_early = op.phase is not Phase.BACKWARD or _repeats_forward_pass(op)
        return is_early and not op.attributes.of_remat and gradients.isdisjoint(op.inputs)

    waiting = Gradients(graph.ops, unless=need_not_wait).vertices
    free = {op for op in graph.ops if op.phase is Phase.BACKWARD and op not in waiting}
    recomputed = {value for op in free for value in op.outputs}
    graph = merge_into_earlier(graph, free)
    ops, needed = [], set[Value]()
    for op in reversed(graph.ops):
        is_layer = bool(op.regions) or op.name in PRODUCTS
        if not recomputed.isdisjoint(op.outputs) and (is_layer or needed.intersection(op.outputs)):
            op = _in_forward_pass(op)
        if op.phase is Phase.FORWARD:
            needed.update(op.inputs)
        ops.append(op)
    return graph.with_ops(reversed(ops))


def _without_barriers(graph: Graph, identities: Collection[Hashable]) -> Graph:
    ops, same = [], dict[Value, Value]()
    for op in graph.ops:
        if op.attributes.of_remat and _identity(op.origin) in identities:
            same.update(zip(op.outputs, (same.get(v, v) for v in op.inputs), strict=True))
        else:
            ops.append(op.map_regions(lambda region: _without_barriers(region, identities)))
    return substitute(graph.with_ops(ops), same)


def drop_wide_remats(step: Compilation) -> bool:
    """Takes out each remat whose weights no single chunk has.

    Input: `step.chunks`, and the graph in `step.uncut`.
    Output: if there is such a remat, that graph without it, a note, and True.
    Example: a `jax.checkpoint` around the whole model loses its barrier and its recomputation.
    """
    chunks = step.chunks
    assert chunks is not None

    def is_wide(barrier: Op) -> bool:
        weights = (w for value in barrier.inputs for w in chunks.weights_read.get(value, ()))
        used = [chunks.users[weight] for weight in weights if chunks.users[weight]]
        return bool(used) and not set.intersection(*used)

    wide = {op.origin for op in step.local.ops if op.attributes.of_remat and is_wide(op)}
    if wide:
        graph, step.inputs, step.notes = step.uncut
        lines = ", ".join(sorted({origin.source for origin in wide}))
        step.notes.append(
            f"The remat at {lines} spans stages and is ignored: put it around each layer"
        )

        step.start_over(_recomputing_early(_without_barriers(graph, set(map(_identity, wide)))))
    return bool(wide)
