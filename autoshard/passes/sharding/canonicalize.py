"""Rewrites that change no result but give propagation more freedom."""

import dataclasses

import jax
import numpy as np
from jax import lax

from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.operations import Intrinsic, apply
from autoshard.ir.rewriting import without_dead_ops

_EXTREMES = {"argmax": lax.reduce_max, "argmin": lax.reduce_min}


def _is_empty(value: Value) -> bool:
    return 0 in value.shape and isinstance(value.dtype, np.dtype)


def _without_empty_parts(op: Op) -> Op:
    """Turns a join or split whose other parts are empty into a copy, which can be split."""
    if op.name not in ("concatenate", "split"):
        return op
    inputs, outputs = (
        tuple(v for v in side if not _is_empty(v)) for side in (op.inputs, op.outputs)
    )
    is_copy = len(inputs) == len(outputs) == 1
    return apply(lax.copy_p, inputs, outputs[0], op.origin) if is_copy else op


def canonicalize(graph: Graph) -> Graph:
    """Copies constants for each use, and gives arg-reductions their extreme value.

    One `zeros` or `iota` may serve arrays that are placed differently, and must not link them.
    The partitioner merges the copies that end up alike. An empty array is a constant too,
    wherever it came from.

    Input: the whole graph.
    Output: the same, with one use for each constant, and no dead operation.
    Example: `i = iota(); a + i, b + i` becomes `a + iota(), b + iota()`.
    """
    ops: list[Op] = []
    generators: dict[Value, Op] = {}
    used: set[Value] = set()

    def own_copy(value: Value) -> Value:
        if _is_empty(value):
            ops.append(Op(Intrinsic.EMPTY_ARRAY, (), (value.like(),)))
            return ops[-1].outputs[0]
        generator = generators.get(value)
        if generator is None or value not in used:
            used.add(value)
            return value
        copy = value.like()
        ops.append(generator.rewired(tuple(map(own_copy, generator.inputs)), (copy,)))
        return copy

    for op in map(_without_empty_parts, graph.ops):
        if op.regions or any(value in generators or _is_empty(value) for value in op.inputs):
            regions = op.regions if op.name == "shard_map" else tuple(map(canonicalize, op.regions))
            op = op.rewired(tuple(map(own_copy, op.inputs)), regions=regions)
        if op.name in _EXTREMES:
            ops.append(_extreme(op))
            op = op.rewired((*op.inputs, *ops[-1].outputs))
        elif op.name == "iota" or (
            op.name == "broadcast_in_dim" and (not op.inputs[0].shape or op.inputs[0] in generators)
        ):
            generators[op.outputs[0]] = op
        ops.append(op)
    outputs = tuple(map(own_copy, graph.outputs))
    return without_dead_ops(Graph(graph.inputs, tuple(ops), outputs))


def _extreme(op: Op) -> Op:
    """The value that an arg-reduction points at. It is dead unless that dimension is split."""
    (operand,), reduce = op.inputs, _EXTREMES[op.name]
    typed = jax.ShapeDtypeStruct(operand.shape, operand.dtype)
    # Its parameters differ between versions of JAX.
    (traced,) = jax.make_jaxpr(lambda x: reduce(x, op.params["axes"]))(typed).eqns
    result = operand.like(op.outputs[0].shape)
    return apply(traced.primitive, [operand], result, op.origin, **traced.params)


def without_constraints(graph: Graph) -> Graph:
    """The graph with the annotations inside it made void."""

    def unconstrained(op: Op) -> Op:
        if op.name == "constraint":
            return dataclasses.replace(op, params={"constraint": None})
        return op if op.name == "shard_map" else op.map_regions(without_constraints)

    return graph.with_ops(map(unconstrained, graph.ops))
