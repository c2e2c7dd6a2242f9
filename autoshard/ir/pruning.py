"""Drops dead values from the signatures of loops, branches and barriers too."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence

import jax.numpy as jnp

from autoshard.ir.graph import Graph, Op, Value


def _at(values: Sequence[Value], positions: Iterable[int]) -> tuple[Value, ...]:
    return tuple(values[position] for position in positions)


def _with_results(region: Graph, positions: Iterable[int]) -> Graph:
    return pruned(Graph(region.inputs, region.ops, _at(region.outputs, positions)))


def inputs_read(regions: Sequence[Graph]) -> set[int]:
    """The positions of the inputs that some region uses."""
    found: set[int] = set()
    for region in regions:
        used = {*region.outputs, *(value for op in region.ops for value in op.inputs)}
        found.update(i for i, value in enumerate(region.inputs) if value in used)
    return found


def _taking(regions: Sequence[Graph], positions: Sequence[int]) -> tuple[Graph, ...]:
    return tuple(Graph(_at(each.inputs, positions), each.ops, each.outputs) for each in regions)


def _pruned_loop(op: Op, wanted: Collection[int]) -> Op:
    """Every carry stays."""
    start, carried = op.params["constants"], op.params["carried"]
    results = sorted({*range(carried), *wanted})
    regions = [*map(pruned, op.regions[:-1]), _with_results(op.regions[-1], results)]
    operands = sorted(inputs_read(regions).union(range(start, start + carried)))
    new = op.rewired(_at(op.inputs, operands), _at(op.outputs, results), _taking(regions, operands))
    constants = sum(position < start for position in operands)
    return dataclasses.replace(new, params={**op.params, "constants": constants})


def _pruned_op(op: Op, live: Collection[Value]) -> Op:
    wanted = [i for i, value in enumerate(op.outputs) if value in live]
    if op.name == "optimization_barrier":
        # The user's own may wait for an activation on purpose.
        is_own = not op.attributes.of_remat
        floats = (i for i, v in enumerate(op.outputs) if jnp.issubdtype(v.dtype, jnp.inexact))
        held = sorted({*wanted, *(floats if is_own else ())})
        return op.rewired(_at(op.inputs, held), _at(op.outputs, held))
    if op.name in ("scan", "while"):
        return _pruned_loop(op, wanted)
    if op.name == "cond":
        regions = [_with_results(region, wanted) for region in op.regions]
        read = sorted(inputs_read(regions))
        inputs = (op.inputs[0], *_at(op.region_operands, read))
        return op.rewired(inputs, _at(op.outputs, wanted), _taking(regions, read))
    return op


def pruned(graph: Graph) -> Graph:
    """The graph without the operations, operands and results that lead to no output or effect."""
    live, kept = set(graph.outputs), []
    for op in reversed(graph.ops):
        if op.effectful or not live.isdisjoint(op.outputs):
            kept.append(_pruned_op(op, live))
            live.update(kept[-1].inputs)
    return graph.with_ops(reversed(kept))
