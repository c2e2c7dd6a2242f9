"""Rewrites of a graph that keep its results, for passes to finish with."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from autoshard.ir.graph import Graph, Op, Value


def without_dead_ops(graph: Graph) -> Graph:
    """Drops the operations that lead to no output and no effect."""
    live = set(graph.outputs)
    kept = []
    for op in reversed(graph.ops):
        if op.effectful or not live.isdisjoint(op.outputs):
            live.update(op.inputs)
            kept.append(op)
    return graph.with_ops(reversed(kept))


def substitute(graph: Graph, replacements: Mapping[Value, Value]) -> Graph:
    """Makes every use of a key a use of its replacement."""

    def replaced(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple([replacements.get(value, value) for value in values])

    ops = tuple(op.rewired(replaced(op.inputs)) for op in graph.ops)
    return Graph(graph.inputs, ops, replaced(graph.outputs))


def copied(graph: Graph) -> Graph:
    """A copy with values of its own, since placements are recorded by value."""
    new: dict[Value, Value] = {}

    def fresh(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(v if v.literal is not None else new.setdefault(v, v.like()) for v in values)

    ops = (
        op.rewired(fresh(op.inputs), fresh(op.outputs), tuple(map(copied, op.regions)))
        for op in graph.ops
    )
    return Graph(fresh(graph.inputs), tuple(ops), fresh(graph.outputs))


def work_key(op: Op) -> Hashable | None:
    """Equal for operations that give equal results. None for one that must not be merged."""
    if op.effectful or op.regions or not op.outputs:
        return None
    inputs = tuple([v if v.literal is None else (v.dtype, v.literal.tobytes()) for v in op.inputs])
    params = tuple([item for item in op.params.items() if item[1] is not None])
    if op.name == "constant" and isinstance(op.params["array"], np.ndarray):
        params = (("array", op.params["array"].tobytes()),)
    types = tuple([(v.shape, v.dtype, v.memory_space) for v in op.outputs])
    key = op.name, inputs, params, op.attributes, types
    try:
        hash(key)
    except TypeError:
        return None
    return key


def in_running_order(graph: Graph) -> Graph:
    """Puts off each operation that stands before one of its operands, by no more than needed."""
    missing = {value for op in graph.ops for value in op.outputs}
    waiting: dict[Value, list[Op]] = defaultdict(list)
    ordered = []
    for next_op in graph.ops:
        pending = [next_op]
        while pending:
            op = pending.pop()
            if (operand := next((v for v in op.inputs if v in missing), None)) is not None:
                waiting[operand].append(op)
                continue
            ordered.append(op)
            missing.difference_update(op.outputs)
            pending += reversed([user for value in op.outputs for user in waiting.pop(value, ())])
    if waiting:
        raise AssertionError("operations depend on each other in a cycle")
    return graph.with_ops(ordered)
