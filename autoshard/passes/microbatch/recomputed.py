"""Keeps the values of the whole batch that a remat would compute again.

A recomputation waits at its barrier for the backward pass, which waits for those very values.
They are computed without the barrier instead, which the partitioner merges with the forward pass.
"""

import dataclasses
from collections.abc import Collection

from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.origin import Phase
from autoshard.ir.rewriting import copied, without_dead_ops


def is_recomputation(op: Op) -> bool:
    origins = op.origin.and_callers() if op.phase is Phase.BACKWARD else ()
    return any("rematted_computation" in origin.scopes for origin in origins)


def _leading_to(graph: Graph, values: Collection[Value]) -> set[Value]:
    """`values`, and the values of the backward pass that they are computed from."""
    needed = set(values)
    for op in reversed(graph.ops):
        if op.attributes.of_remat:
            pairs = zip(op.inputs, op.outputs, strict=True)
            needed.update(before for before, after in pairs if after in needed)
        elif op.phase is Phase.BACKWARD and not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
    return needed


def keep_from_forward_pass(graph: Graph, uses: Collection[tuple[Op, int]]) -> Graph:
    """Makes the given operands follow from the forward pass alone."""
    needed = _leading_to(graph, [op.inputs[index] for op, index in uses])
    early: dict[Value, Value] = {}
    ops = []
    for op in graph.ops:
        operands = tuple(early.get(value, value) for value in op.inputs)
        if op.attributes.of_remat:
            early.update(zip(op.outputs, operands, strict=True))
        elif op.phase is Phase.BACKWARD and not needed.isdisjoint(op.outputs):
            results = tuple(value.like() for value in op.outputs)
            early.update(zip(op.outputs, results, strict=True))
            copy = op.rewired(operands, results, tuple(map(copied, op.regions)))
            origin = dataclasses.replace(op.origin, phase=Phase.FORWARD)
            ops.append(dataclasses.replace(copy, origin=origin))
        chosen = (operands[i] if (op, i) in uses else v for i, v in enumerate(op.inputs))
        ops.append(op.rewired(tuple(chosen)))
    return without_dead_ops(graph.with_ops(ops))
