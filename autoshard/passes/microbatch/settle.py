"""Handles values that are made in each micro-batch but are not split over time.

A scan over layers gives some beside its per-example results, like a random stream's counter. With
`coupling="local"` each micro-batch's own statistics are such values too: a sum over the batch
becomes the micro-batch's sum times their number, so a mean over the batch becomes its own mean.
Where such values leave the loop, the former are simply kept and the latter averaged.
"""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp

from autoshard.ir.collectives import Move
from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.origin import Origin, Phase
from autoshard.ir.time_axis import TIME
from autoshard.passes.microbatch.timeline import Timeline, is_sink


def _estimate(sink: Op, count: int) -> Op:
    scales = sink.params["reduction"] == "sum" and sink.inputs[0].dtype != bool

    def run(x: Any) -> Any:
        return jnp.multiply(x, count) if scales else jnp.asarray(x)

    return Op("estimate", sink.inputs, sink.outputs, origin=sink.origin, run=run)


def _with_estimates(op: Op, count: int) -> Op:
    if is_sink(op):
        return _estimate(op, count)
    if not any(is_sink(inner) for region in op.regions for inner in region.walk()):
        return op
    regions = (
        Graph(r.inputs, tuple(_with_estimates(o, count) for o in r.ops), r.outputs)
        for r in op.regions
    )
    return op.rewired(op.inputs, regions=tuple(regions))


def _serving(graph: Graph, timed: Collection[Value], per_example: set[Op]) -> set[Op]:
    """`per_example`, and what leads to it other than through an update.

    An update waits for the whole batch's gradients, even if the model then runs again.
    """
    gradients: set[Value] = set()
    updates = set()
    for op in graph.ops:
        read = gradients.intersection(op.inputs)
        runs_again = op in per_example and not all(value in timed for value in read)
        if op.origin.phase is Phase.BACKWARD or (read and not runs_again):
            gradients.update(op.outputs)
            if op.origin.phase is Phase.OUTSIDE and op not in per_example:
                updates.add(op)
    serving, needed = set(per_example), set[Value]()
    for op in reversed(graph.ops):
        if op in serving or (op not in updates and not needed.isdisjoint(op.outputs)):
            serving.add(op)
            needed.update(op.inputs)
    return serving


def settle(
    graph: Graph, timed: Collection[Value], weights: Collection[Value], count: int, local: bool
) -> Graph:
    """Afterwards, a value leaves the loop only through a sink."""
    timeline = Timeline(graph, timed, weights)
    per_example = {op for op in graph.ops if any(value in timed for value in op.outputs)}
    serving = _serving(graph, timed, per_example)
    estimated = {
        op for op in timeline.couplings if local and op.name == Move.ALL_REDUCE and op in serving
    }
    inside: dict[Value, str] = {}  # With the reduction that each would leave the loop by.
    outside: dict[Value, Value] = {}
    late: set[Value] = set()
    ops: list[Op] = []

    def leave(value: Value, origin: Origin) -> Value:
        if value in inside and value not in outside:
            is_float = jnp.issubdtype(value.dtype, jnp.inexact)
            params = {"axes": (TIME,), "reduction": inside[value] if is_float else "last"}
            outside[value] = Value(value.shape, value.dtype)
            ops.append(Op(Move.ALL_REDUCE, (value,), (outside[value],), params, origin))
            late.add(outside[value])
        return outside.get(value, value)

    for op in graph.ops:
        changed = _with_estimates(op, count) if op in estimated or op.regions else op
        kinds = {inside[value] for value in op.inputs if value in inside}
        is_differentiated = op.origin.phase is not Phase.OUTSIDE and late.isdisjoint(op.inputs)
        stays = not op.effectful and (op in serving or ("mean" in kinds and is_differentiated))
        if changed is not op or op in per_example or (kinds and stays and not is_sink(op)):
            kind = "mean" if changed is not op or "mean" in kinds else "last"
            inside |= {value: kind for value in op.outputs if value not in timed}
        elif kinds and not is_sink(op):
            changed = op.rewired(tuple(leave(value, op.origin) for value in op.inputs))
        if (is_sink(changed) and op.outputs[0] in timeline.late) or not late.isdisjoint(
            changed.inputs
        ):
            late.update(op.outputs)
        ops.append(changed)
    outputs = tuple(leave(value, Origin()) for value in graph.outputs)
    return Graph(graph.inputs, tuple(ops), outputs)
