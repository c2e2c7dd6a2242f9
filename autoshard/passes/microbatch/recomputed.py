"""Keeps the values of the whole batch that a remat would compute again.

A recomputation waits at its barrier for the backward pass, which waits for those very values.
They are computed without the barrier instead, which the partitioner merges with the forward pass.
"""

import dataclasses
from collections.abc import Collection

from autoshard.ir.graph import Graph, Op, Value, copied, without_dead_ops
from autoshard.ir.origin import Origin, Phase


def is_recomputation(op: Op) -> bool:
    origin: Origin | None = op.origin if op.origin.phase is Phase.BACKWARD else None
    while origin is not None:
        scopes = origin.name_stack.stack if origin.name_stack else ()
        if any(scope.name == "rematted_computation" for scope in scopes):
            return True
        origin = origin.caller
    return False


def _leading_to(graph: Graph, values: Collection[Value]) -> set[Value]:
    """`values`, and the values of the backward pass that they are computed from."""
    needed = set(values)
    for op in reversed(graph.ops):
        if op.params.get("of_remat"):
            pairs = zip(op.inputs, op.outputs, strict=True)
            needed.update(before for before, after in pairs if after in needed)
        elif op.origin.phase is Phase.BACKWARD and not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
    return needed


def keep_from_forward_pass(graph: Graph, uses: Collection[tuple[Op, int]]) -> Graph:
    """Makes the given operands follow from the forward pass alone."""
    needed = _leading_to(graph, [op.inputs[index] for op, index in uses])
    early: dict[Value, Value] = {}
    ops = []
    for op in graph.ops:
        operands = tuple(early.get(value, value) for value in op.inputs)
        if op.params.get("of_remat"):
            early.update(zip(op.outputs, operands, strict=True))
        elif op.origin.phase is Phase.BACKWARD and not needed.isdisjoint(op.outputs):
            results = tuple(Value(value.shape, value.dtype) for value in op.outputs)
            early.update(zip(op.outputs, results, strict=True))
            copy = op.rewired(operands, results, tuple(map(copied, op.regions)))
            origin = dataclasses.replace(op.origin, phase=Phase.FORWARD)
            ops.append(dataclasses.replace(copy, origin=origin))
        chosen = (operands[i] if (op, i) in uses else v for i, v in enumerate(op.inputs))
        ops.append(op.rewired(tuple(chosen)))
    return without_dead_ops(Graph(graph.inputs, tuple(ops), graph.outputs))
