"""Adds each layer's gradient to its total as a scan makes it, so that no second stack is held."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import lax

from autoshard.capture.jaxprs import traced_ops
from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.operations import Intrinsic
from autoshard.passes.compilation import Compilation


def _added(total: Any, row: Any, term: Any) -> Any:
    before = lax.dynamic_index_in_dim(total, row, allow_negative_indices=False)
    after = before + term[None].astype(total.dtype)
    return lax.dynamic_update_index_in_dim(total, after, row, 0, allow_negative_indices=False)


def _with_totals(scan: Op, additions: Mapping[Value, Op]) -> list[Op]:
    """The scan, carrying the totals that some of its stacked results were added to."""
    (body,), count = scan.regions, scan.params["carried"]
    end, length = scan.params["constants"] + count, scan.params["length"]
    stacked = list(zip(scan.outputs[count:], body.outputs[count:], strict=True))
    added = [(additions[outer], inner) for outer, inner in stacked if outer in additions]
    kept = [(outer, inner) for outer, inner in stacked if outer not in additions]
    counting, (rows,) = traced_ops(lambda: lax.iota(np.int32, length), (), scan.origin)
    row, ops, before, after = rows.like(()), list(body.ops), [], []
    for addition, term in added:
        before.append(addition.inputs[0].like())
        adding, (total,) = traced_ops(_added, (before[-1], row, term), addition.origin)
        ops += adding
        after.append(total)
    region = Graph(
        (*body.inputs[:end], *before, *body.inputs[end:], row),
        tuple(ops),
        (*body.outputs[:count], *after, *(inner for _, inner in kept)),
    )
    carrying = scan.rewired(
        (*scan.inputs[:end], *(op.inputs[0] for op, _ in added), *scan.inputs[end:], rows),
        (*scan.outputs[:count], *(op.outputs[0] for op, _ in added), *(v for v, _ in kept)),
        (region,),
    )
    params = {**scan.params, "carried": count + len(added)}
    return [*counting, dataclasses.replace(carrying, params=params)]


def _in_scans(graph: Graph) -> Graph:
    uses = Counter(value for op in graph.ops for value in op.inputs)
    uses.update(graph.outputs)
    scans = [op for op in graph.ops if op.name == "scan" and op.params["length"] > 1]
    stacked = {value for scan in scans for value in scan.outputs[scan.params["carried"] :]}
    additions = {
        op.inputs[1]: op
        for op in graph.ops
        if op.name == Intrinsic.ACCUMULATE and op.params["reduction"] in ("sum", "mean")
        if op.inputs[1] in stacked and uses[op.inputs[1]] == 1 and op.inputs[0] in graph.inputs
    }
    moved, ops = set(additions.values()), []
    for op in graph.ops:
        if not additions.keys().isdisjoint(op.outputs):
            ops += _with_totals(op, additions)
        elif op not in moved:
            ops.append(op.map_regions(_in_scans) if op.name == Intrinsic.MICROBATCHES else op)
    return graph.with_ops(ops)


def accumulate_in_scans(step: Compilation) -> None:
    """Moves the sum over micro-batches of a scan's stacked result into the scan.

    Input: per-device programs with accumulators.
    Output: the same, with scans that carry totals.
    Example: `accumulate(total, scan(...))` becomes a scan whose iteration `i` adds to `total[i]`.
    """
    if step.staged is None:
        step.local = _in_scans(step.local)
    for program in step.staged.programs if step.staged else ():
        program.graph = _in_scans(program.graph)
