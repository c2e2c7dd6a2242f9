"""Turns sinks into loops over the micro-batches: a prologue, and one pass or two.

Each loop recomputes what its sinks need, so nothing per-example is kept between passes.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from autoshard.ir.flops import VIEWS
from autoshard.ir.graph import Graph, Op, Value, in_running_order, without_dead_ops
from autoshard.passes.microbatch.accumulators import accumulator
from autoshard.passes.microbatch.timeline import Timeline, is_sink


def prologue_passes(timeline: Timeline) -> list[list[Op]]:
    """The sinks of the inputs alone, like a count of labels, grouped by how many precede them."""
    depth: dict[Value, int] = defaultdict(int)
    passes = defaultdict(list)
    for op in timeline.graph.ops:
        before = max((depth[value] for value in op.inputs), default=0)
        depth.update(dict.fromkeys(op.outputs, before + is_sink(op)))
        if is_sink(op) and op.outputs[0] not in timeline.late:
            passes[before].append(op)
    return list(passes.values())


def main_passes(timeline: Timeline) -> list[list[Op]]:
    timeline.check_one_round()
    couplings = set(timeline.couplings)
    last = [op for op in timeline.sinks if op.outputs[0] in timeline.late and op not in couplings]
    return [sinks for sinks in (timeline.couplings, last) if sinks]


def _loop(timeline: Timeline, sinks: Sequence[Op], count: int, redone: set[Op]) -> list[Op]:
    accumulators = [accumulator(sink, count) for sink in sinks]
    adding = {sink: each.add for sink, each in zip(sinks, accumulators, strict=True)}
    needed: dict[Value, None] = {}
    body = []
    for op in reversed(timeline.graph.ops):
        is_inside = op in timeline.repeated or op in redone
        if op in adding or (is_inside and any(value in needed for value in op.outputs)):
            body.append(adding.get(op, op))
            for value in op.outputs if op not in adding else ():
                needed.pop(value, None)
            needed |= {value: None for value in op.inputs if value.literal is None}
    inputs = (*needed, *(each.start.outputs[0] for each in accumulators))
    totals = tuple(each.add.outputs[0] for each in accumulators)
    region = in_running_order(
        Graph(inputs, _adding_early(body[::-1], set(adding.values())), totals)
    )
    params = {"constants": len(needed), "carried": len(totals), "length": count}
    loop = Op("microbatches", inputs, totals, params, sinks[0].origin, regions=(region,))
    return [*(each.start for each in accumulators), loop, *(each.finish for each in accumulators)]


def _adding_early(body: Sequence[Op], adds: set[Op]) -> tuple[Op, ...]:
    """With the additions first, `in_running_order` puts each right behind its operand."""
    return (*(op for op in body if op in adds), *(op for op in body if op not in adds))


def roll(
    timeline: Timeline,
    passes: Sequence[Sequence[Op]],
    count: int,
    is_redone: Callable[[Op], bool] = lambda _: False,
) -> Graph:
    """Replaces the sinks of each pass with a loop.

    Args:
        is_redone: Picks operations that could run once, but whose results, and all that follows
            from those, are too large to keep: they run in the loop.
    """
    graph, redone, fresh = timeline.graph, set(), set[Value]()
    for op in graph.ops:
        follows = not fresh.isdisjoint(op.inputs) and op not in timeline.repeated
        if not (is_sink(op) or op.effectful) and (is_redone(op) or follows):
            redone.add(op)
            fresh.update(op.outputs)
        elif op.name in VIEWS:
            redone.add(op)
    loops = {sinks[0]: _loop(timeline, sinks, count, redone) for sinks in passes}
    rolled = {sink for sinks in passes for sink in sinks}
    ops = [new for op in graph.ops for new in loops.get(op, () if op in rolled else (op,))]
    return without_dead_ops(in_running_order(Graph(graph.inputs, tuple(ops), graph.outputs)))
