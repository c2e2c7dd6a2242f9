"""Casts a chunk's stacked weights before its scan, so that FSDP gathers them narrow.

A pipeline gathers a stage's weights once a step, outside its scans.
"""

from collections.abc import Collection

from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.operations import CAST, cast
from autoshard.ir.rewriting import substitute
from autoshard.passes.compilation import Compilation
from autoshard.passes.pipeline.stacks import cuts_off_a_chunk


def _only_casts(body: Graph, layer: Value) -> list[Op]:
    """The uses of `layer`, if all of them round it to one narrower type."""
    uses = [op for op in body.ops if layer in op.inputs]
    narrows = all(op.name == CAST and op.outputs[0].nbytes < layer.nbytes for op in uses)
    is_alike = narrows and len({op.outputs[0].dtype for op in uses}) == 1
    return uses if is_alike and layer not in body.outputs else []


def _narrowed(scan: Op, weights: Collection[Value]) -> list[Op]:
    (body,), operands, casts = scan.regions, list(scan.inputs), []
    for index in range(scan.params["constants"] + scan.params["carried"], len(operands)):
        if operands[index] in weights and (uses := _only_casts(body, body.inputs[index])):
            narrow = uses[0].outputs[0].like()
            casts.append(cast(operands[index], narrow.dtype, scan.origin))
            operands[index] = casts[-1].outputs[0]
            inputs = (*body.inputs[:index], narrow, *body.inputs[index + 1 :])
            rest = Graph(inputs, tuple(op for op in body.ops if op not in uses), body.outputs)
            body = substitute(rest, {op.outputs[0]: narrow for op in uses})
    return [*casts, scan.rewired(tuple(operands), regions=(body,))] if casts else [scan]


def narrow_stacks(step: Compilation) -> None:
    """Moves a cast that every layer makes of its weights out of the chunk's scan.

    Input: a graph whose stacks are cut.
    Output: the same, with scans over the narrow weights.
    Example: `scan(x, w) {x @ bf16(w)}` becomes `scan(x, bf16(w)) {x @ w}`.
    """
    graph, ops = step.graph, []
    weights = {graph.inputs[index] for index in step.inputs.weights}
    for op in graph.ops:
        if cuts_off_a_chunk(op) and op.inputs[0] in weights:
            weights.update(op.outputs)
        ops += _narrowed(op, weights) if op.name == "scan" and op.attributes.is_chunk else [op]
    step.graph = graph.with_ops(ops)
