"""Which operations stay tied to each other when a step is sorted over time."""

import numpy as np

from autoshard.ir.graph import Graph, Op, Value, substitute
from autoshard.rules.callbacks import is_ordered


def without_barrier_ties(graph: Graph, is_region: bool = False) -> Graph:
    """Gives each operand of the user's barriers one of its own, and the step's inputs none.

    One barrier would make weights per-example values, rows wait for a sum over the batch, and all
    its operands meet on one stage.
    """
    ops, same, inputs = [], dict[Value, Value](), set(() if is_region else graph.inputs)
    for op in graph.ops:
        if op.regions and op.name != "shard_map":
            regions = tuple(without_barrier_ties(r, is_region=True) for r in op.regions)
            op = op.rewired(op.inputs, regions=regions)
        if op.name != "optimization_barrier" or op.params["of_remat"]:
            ops.append(op)
            continue
        for before, after in zip(op.inputs, op.outputs, strict=True):
            if (source := same.get(before, before)) in inputs:
                same[after] = source
            else:
                ops.append(op.rewired((before,), (after,)))
    untied = Graph(graph.inputs, tuple(ops), graph.outputs)
    return substitute(untied, same) if same else untied


def _passing_token(op: Op, token: Value) -> Op:
    inputs = tuple(Value(value.shape, value.dtype) for value in (*op.inputs, token))
    results = tuple(Value(value.shape, value.dtype) for value in op.outputs)
    region = Graph(inputs, (op.rewired(inputs[:-1], results),), (*results, inputs[-1]))
    outputs = (*op.outputs, Value((), token.dtype))
    return Op("in_order", (*op.inputs, token), outputs, {}, op.origin, None, (region,), True)


def with_effects_in_order(graph: Graph) -> Graph:
    """Threads a token through the ordered effects, so that no later pass can swap two."""
    token, ops = Value((), np.dtype(bool), np.asarray(True)), []
    for op in graph.ops:
        if op.effectful and is_ordered(op):
            op = _passing_token(op, token)
            token = op.outputs[-1]
        ops.append(op)
    return Graph(graph.inputs, tuple(ops), graph.outputs)
