"""Finds indices that only name their own row, as the first of `x[arange(B), i]` does.

Without this, such a gather would look as if any row might read any other.
"""

import jax.numpy as jnp

from autoshard.ir.graph import Graph, Op, Value
from autoshard.passes.sharding.index_facts import Fact, Number, OfRows, Special, infer, own_rows_of
from autoshard.rules.gather_scatter import SCATTERS, read_indexing


def _known(facts: dict[Value, Fact | None], value: Value) -> Fact | None:
    if value.literal is not None and jnp.issubdtype(value.dtype, jnp.integer):
        return Number(int(value.literal))
    return facts.get(value)


def _marked(op: Op, fact: Fact) -> Op:
    """Keeps only what fits the operand's rows. Else a later change of shapes could make it fit."""
    claimed = own_rows_of(op, fact)
    fitting = read_indexing(op.marked(own_rows=claimed)).own_rows
    kept = tuple(own if number in fitting else None for number, own in enumerate(claimed))
    return op.marked(own_rows=kept) if fitting else op


def _track_regions(op: Op, facts: dict[Value, Fact | None]) -> Op:
    known = [_known(facts, value) for value in op.inputs]
    if op.name == "cond":
        passed = known[1:]
    else:
        start, carried = op.params["constants"], op.params["carried"]
        rows = (f.fact if isinstance(f, OfRows) else None for f in known[start + carried :])
        passed = [*known[:start], *[None] * carried, *rows]
    for region in op.regions:
        facts.update(zip(region.inputs, passed, strict=True))
    regions = tuple(_track(region, facts) for region in op.regions)
    for position, result in enumerate(op.outputs):
        if op.name == "cond":
            found = [
                f for r in regions if (f := facts.get(r.outputs[position])) != Special.UNDEFINED
            ]
            facts[result] = found[0] if found and found.count(found[0]) == len(found) else None
        elif position >= carried and (fact := facts.get(regions[0].outputs[position])):
            facts[result] = OfRows(fact)
    return op.rewired(op.inputs, regions=regions)


def _track(graph: Graph, facts: dict[Value, Fact | None]) -> Graph:
    ops = []
    for op in graph.ops:
        known = [_known(facts, value) for value in op.inputs]
        if op.regions and op.name != "shard_map":
            op = _track_regions(op, facts)
        elif op.name == "optimization_barrier":
            facts.update(zip(op.outputs, known, strict=True))
        elif op.name in ("gather", *SCATTERS):
            if known[1] and not isinstance(known[1], Number):
                op = _marked(op, known[1])
        elif op.outputs and (any(known) or not known) and (fact := infer(op, known)):
            facts[op.outputs[0]] = fact
        ops.append(op)
    return graph.with_ops(ops)


def track_indices(graph: Graph) -> Graph:
    """Marks the gathers and scatters whose indices stay in their own row.

    Input: the whole graph.
    Output: the same, with the attribute `own_rows`.
    Example: the gather of `x[arange(8), labels]` gets `own_rows=(OwnRow(dim=0), None)`.
    """
    return _track(graph, {})
