"""Handles values that are made in each micro-batch but are not split over time.

A scan over layers gives some beside its per-example results, like a random stream's counter. With
`coupling="local"` each micro-batch's own statistics are such values too: a sum over the batch
becomes the micro-batch's sum times their number, so a mean over the batch becomes its own mean.
Where such values leave the loop, the former are simply kept and the latter averaged.
"""

import jax.numpy as jnp
from jax import lax

from autoshard.ir.collectives import Move
from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.operations import apply
from autoshard.ir.origin import Origin, Phase
from autoshard.ir.time_axis import TIME
from autoshard.passes.analysis.dependence import ancestors
from autoshard.passes.compilation import Compilation
from autoshard.passes.microbatch.gradients import batch_gradients
from autoshard.passes.microbatch.repetition import MicrobatchLoop, is_accumulation


def _estimate(accumulation: Op, count: int) -> Op:
    """The whole batch's value, as one micro-batch would guess it."""
    (value,), (result,) = accumulation.inputs, accumulation.outputs
    if accumulation.params["reduction"] == "sum" and value.dtype != bool:
        return apply(
            lax.mul_p, [value, Value.scalar(count, value.dtype)], result, accumulation.origin
        )
    return apply(lax.copy_p, [value], result, accumulation.origin)


def _with_estimates(op: Op, count: int) -> Op:
    if is_accumulation(op):
        return _estimate(op, count)
    if not any(is_accumulation(inner) for inner in op.inner_ops()):
        return op
    return op.map_regions(lambda r: r.with_ops(_with_estimates(inner, count) for inner in r.ops))


def settle_statistics(step: Compilation) -> None:
    """Makes every value leave the micro-batches through a collective over time.

    Input: `step.local` and `step.timed`.
    Output: `step.local`.
    Example: with `coupling="local"` and two micro-batches, the `all-reduce(s)` over time in a batch
    norm becomes `mul(s, 2)`, and the running mean leaves by `all-reduce[reduction=mean]`.
    """
    graph, timed, local = step.local, step.timed, step.request.has_local_statistics
    loop = MicrobatchLoop(graph, timed, step.inputs.model)
    per_example = {op for op in graph.ops if any(value in timed for value in op.outputs)}
    # An update waits for the whole batch's gradients, even if the model then runs again.
    updates = batch_gradients(step, graph, graph.ops, per_example, timed).updates
    serving = ancestors(graph.ops, per_example, updates)
    estimated = {
        op for op in loop.couplings if local and op.name == Move.ALL_REDUCE and op in serving
    }
    inside: dict[Value, str] = {}  # With the reduction that each would leave the loop by.
    outside: dict[Value, Value] = {}
    late: set[Value] = set()
    ops: list[Op] = []

    def leave(value: Value, origin: Origin) -> Value:
        if value in inside and value not in outside:
            is_float = jnp.issubdtype(value.dtype, jnp.inexact)
            params = {"axes": (TIME,), "reduction": inside[value] if is_float else "last"}
            outside[value] = value.like()
            ops.append(Op(Move.ALL_REDUCE, (value,), (outside[value],), params, origin))
            late.add(outside[value])
        return outside.get(value, value)

    for op in graph.ops:
        changed = _with_estimates(op, step.sizes[TIME]) if op in estimated or op.regions else op
        kinds = {inside[value] for value in op.inputs if value in inside}
        is_differentiated = op.phase is not Phase.OUTSIDE and late.isdisjoint(op.inputs)
        stays = not op.effectful and (op in serving or ("mean" in kinds and is_differentiated))
        if changed is not op or op in per_example or (kinds and stays and not is_accumulation(op)):
            kind = "mean" if changed is not op or "mean" in kinds else "last"
            inside |= {value: kind for value in op.outputs if value not in timed}
        elif kinds and not is_accumulation(op):
            changed = op.rewired(tuple(leave(value, op.origin) for value in op.inputs))
        is_late_sum = is_accumulation(changed) and op.outputs[0] in loop.late
        if is_late_sum or not late.isdisjoint(changed.inputs):
            late.update(op.outputs)
        ops.append(changed)
    outputs = tuple(leave(value, Origin()) for value in graph.outputs)
    step.local = Graph(graph.inputs, tuple(ops), outputs)
