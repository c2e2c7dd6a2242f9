"""Takes out the sorts whose order changes no result."""

from collections.abc import Collection, Mapping

from autoshard.ir.graph import Graph, Obstacle, Op, OrderMatters, Value
from autoshard.ir.pruning import pruned
from autoshard.ir.rewriting import substitute
from autoshard.passes.sorting.orders import Unsorter, is_candidate


def _used(graph: Graph) -> set[Value]:
    found = set(graph.outputs)
    for op in graph.walk():
        found.update(op.inputs, *(region.outputs for region in op.regions))
    return found


def _finished(graph: Graph, copies: Collection[Op], kept: Mapping[Op, OrderMatters]) -> Graph:
    """Drops the copies, and tells each sort that stays why."""
    originals: dict[Value, Value] = {}
    ops = []
    for op in graph.ops:
        if op in copies:
            originals[op.outputs[0]] = originals.get(op.inputs[0], op.inputs[0])
        elif op in kept:
            ops.append(op.marked(order_matters=kept[op]))
        else:
            ops.append(op.map_regions(lambda region: _finished(region, copies, kept)))
    return substitute(graph.with_ops(ops), originals)


def has_sorts(graph: Graph) -> bool:
    return any(map(is_candidate, graph.walk()))


def unsort(graph: Graph) -> Graph:
    """Leaves rows in their own order wherever a sort only groups them for work on each row.

    That work is then split like any other, and `sort_rows` sorts what each device has.

    Input: the whole graph.
    Output: the same results, with a `routed-dot` for each `ragged_dot` of such rows. A sort that
    stays has the attribute `order_matters`.
    Example: with `order = argsort(keys)`, `ragged_dot(x[order], w, bincount(keys))[argsort(order)]`
    becomes `routed-dot(x, w, keys)`.
    """
    if not has_sorts(graph):
        return graph
    kept: dict[Op, OrderMatters] = {}
    while True:
        attempt = Unsorter(kept)
        rewritten = attempt.run(graph)
        if not attempt.sorts:
            return _finished(graph, (), kept)
        attempt.see(OrderMatters(Obstacle.RESULT), rewritten.outputs, None)
        rewritten = pruned(rewritten)
        used, count = _used(rewritten), len(kept)
        for orders, why, results in attempt.sightings:
            if results is None or not used.isdisjoint(results):
                for sort in (sort for order in orders for sort in attempt.sorts[order]):
                    kept.setdefault(sort, why)
        if len(kept) == count:
            return _finished(rewritten, attempt.copies, kept)
