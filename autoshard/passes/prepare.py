"""Rewrites that change no result but give propagation more freedom."""

import numpy as np
from jax import lax

from autoshard.ir.graph import Graph, Op, Value, without_dead_ops

_EXTREMES = {"argmax": "reduce_max", "argmin": "reduce_min"}


def _is_empty(value: Value) -> bool:
    return 0 in value.shape and isinstance(value.dtype, np.dtype)


def _without_empty_parts(op: Op) -> Op:
    """Joining or splitting off nothing keeps no dimension whole."""
    if op.name not in ("concatenate", "split"):
        return op
    inputs, outputs = (
        tuple(v for v in side if not _is_empty(v)) for side in (op.inputs, op.outputs)
    )
    is_copy = len(inputs) == len(outputs) == 1
    return Op("copy", inputs, outputs, {}, op.origin, lax.copy_p) if is_copy else op


def prepare(graph: Graph) -> Graph:
    """Copies constants for each use, and gives arg-reductions their extreme value.

    One `zeros` or `iota` may serve arrays that are placed differently, and must not link them.
    The partitioner merges the copies that end up alike. An empty array is a constant too,
    wherever it came from.
    """
    ops: list[Op] = []
    generators: dict[Value, Op] = {}
    used: set[Value] = set()

    def own_copy(value: Value) -> Value:
        if _is_empty(value):
            ops.append(Op("empty_array", (), (Value(value.shape, value.dtype),)))
            return ops[-1].outputs[0]
        generator = generators.get(value)
        if generator is None or value not in used:
            used.add(value)
            return value
        copy = Value(value.shape, value.dtype)
        ops.append(generator.rewired(tuple(map(own_copy, generator.inputs)), (copy,)))
        return copy

    for op in map(_without_empty_parts, graph.ops):
        if op.regions or any(value in generators or _is_empty(value) for value in op.inputs):
            regions = op.regions if op.name == "shard_map" else tuple(map(prepare, op.regions))
            op = op.rewired(tuple(map(own_copy, op.inputs)), regions=regions)
        if op.name in _EXTREMES:
            op = op.rewired((*op.inputs, _add_extreme(op, ops)))
        elif op.name == "iota" or (
            op.name == "broadcast_in_dim" and (not op.inputs[0].shape or op.inputs[0] in generators)
        ):
            generators[op.outputs[0]] = op
        ops.append(op)
    outputs = tuple(map(own_copy, graph.outputs))
    return without_dead_ops(Graph(graph.inputs, tuple(ops), outputs))


def _add_extreme(op: Op, ops: list[Op]) -> Value:
    """XLA drops it again unless the reduced dimension is split."""
    (operand,), axes = op.inputs, op.params["axes"]
    extreme = Value(op.outputs[0].shape, operand.dtype)
    method = op.name.removeprefix("arg")
    ops.append(
        Op(
            _EXTREMES[op.name],
            (operand,),
            (extreme,),
            {"axes": axes},
            op.origin,
            run=lambda x: getattr(x, method)(axes),
        )
    )
    return extreme
