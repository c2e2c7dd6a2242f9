"""Which operations stay tied to each other when a step is sorted over time."""

import numpy as np

from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.operations import Intrinsic
from autoshard.ir.rewriting import substitute
from autoshard.passes.compilation import Compilation
from autoshard.rules.callbacks import is_ordered


def untie_barriers(graph: Graph, is_region: bool = False) -> Graph:
    """Gives each operand of the user's barriers one of its own, and the step's inputs none.

    One barrier would make weights per-example values, rows wait for a sum over the batch, and all
    its operands meet on one stage.

    Input: the whole graph.
    Output: the same, in which only remat's barriers have several operands.
    Example: `barrier(sin(x), cos(x), w)` becomes `barrier(sin(x)), barrier(cos(x)), w`.
    """
    ops, same, inputs = [], dict[Value, Value](), set(() if is_region else graph.inputs)
    for op in graph.ops:
        if op.regions and op.name != "shard_map":
            op = op.map_regions(lambda region: untie_barriers(region, is_region=True))
        if op.name != "optimization_barrier" or op.attributes.of_remat:
            ops.append(op)
            continue
        for before, after in zip(op.inputs, op.outputs, strict=True):
            if (source := same.get(before, before)) in inputs:
                same[after] = source
            else:
                ops.append(op.rewired((before,), (after,)))
    untied = graph.with_ops(ops)
    return substitute(untied, same) if same else untied


def _passing_token(op: Op, token: Value) -> Op:
    inputs = tuple(value.like() for value in (*op.inputs, token))
    results = tuple(value.like() for value in op.outputs)
    region = Graph(inputs, (op.rewired(inputs[:-1], results),), (*results, inputs[-1]))
    outputs = (*op.outputs, Value((), token.dtype))
    return Op(
        Intrinsic.IN_ORDER, (*op.inputs, token), outputs, {}, op.origin, None, (region,), True
    )


def order_effects(step: Compilation) -> None:
    """Threads a token through the ordered effects, so that no later pass can swap two.

    Input: `step.local`.
    Output: the same, with each ordered effect inside an `in-order` operation.
    Example: `print(a); print(b)` becomes `t = in-order(a, True); in-order(b, t)`.
    """
    token, ops = Value.scalar(True, np.dtype(bool)), []
    for op in step.local.ops:
        if op.effectful and is_ordered(op):
            op = _passing_token(op, token)
            token = op.outputs[-1]
        ops.append(op)
    step.local = step.local.with_ops(ops)
