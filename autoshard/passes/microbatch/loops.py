"""Turns accumulations into loops over the micro-batches: a prologue, and one pass or two.

Each loop recomputes what its accumulations need, so nothing per-example is kept between passes.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.operations import VIEWS, Intrinsic
from autoshard.ir.rewriting import in_running_order, without_dead_ops
from autoshard.ir.time_axis import TIME
from autoshard.passes.compilation import Compilation
from autoshard.passes.microbatch.accumulators import accumulator
from autoshard.passes.microbatch.repetition import MicrobatchLoop, is_accumulation


def prologue_passes(loop: MicrobatchLoop) -> list[list[Op]]:
    """The accumulations of the inputs alone, like a count of labels, by how many precede them."""
    depth: dict[Value, int] = defaultdict(int)
    passes = defaultdict(list)
    for op in loop.graph.ops:
        before = max((depth[value] for value in op.inputs), default=0)
        depth.update(dict.fromkeys(op.outputs, before + is_accumulation(op)))
        if is_accumulation(op) and op.outputs[0] not in loop.late:
            passes[before].append(op)
    return list(passes.values())


def _loop(
    loop: MicrobatchLoop, accumulations: Sequence[Op], count: int, redone: set[Op]
) -> list[Op]:
    accumulators = [accumulator(accumulation, count) for accumulation in accumulations]
    adding = {
        accumulation: each.add
        for accumulation, each in zip(accumulations, accumulators, strict=True)
    }
    needed: dict[Value, None] = {}
    body = []
    for op in reversed(loop.graph.ops):
        is_inside = op in loop.repeated or op in redone
        if op in adding or (is_inside and any(value in needed for value in op.outputs)):
            body.append(adding.get(op, op))
            for value in op.outputs if op not in adding else ():
                needed.pop(value, None)
            needed |= {value: None for value in op.inputs if value.literal is None}
    inputs = (*needed, *(each.start.outputs[0] for each in accumulators))
    totals = tuple(each.add.outputs[0] for each in accumulators)
    # With the additions first, each ends up right behind its operand.
    body.reverse()
    body.sort(key=lambda op: op.name != Intrinsic.ACCUMULATE)
    region = in_running_order(Graph(inputs, tuple(body), totals))
    params = {"constants": len(needed), "carried": len(totals), "length": count}
    rolled = Op(
        Intrinsic.MICROBATCHES, inputs, totals, params, accumulations[0].origin, regions=(region,)
    )
    return [*(each.start for each in accumulators), rolled, *(each.finish for each in accumulators)]


def roll(
    loop: MicrobatchLoop,
    passes: Sequence[Sequence[Op]],
    count: int,
    is_redone: Callable[[Op], object] = lambda _: False,
) -> Graph:
    """Replaces the accumulations of each pass with a loop.

    Args:
        is_redone: Picks operations that could run once, but whose results, and all that follows
            from those, are too large to keep: they run in the loop.
    """
    graph, redone, fresh = loop.graph, set(), set[Value]()
    for op in graph.ops:
        follows = not fresh.isdisjoint(op.inputs) and op not in loop.repeated
        if not (is_accumulation(op) or op.effectful) and (is_redone(op) or follows):
            redone.add(op)
            fresh.update(op.outputs)
        elif op.name in VIEWS:
            redone.add(op)
    loops = {
        accumulations[0]: _loop(loop, accumulations, count, redone) for accumulations in passes
    }
    rolled = {accumulation for accumulations in passes for accumulation in accumulations}
    ops = [new for op in graph.ops for new in loops.get(op, () if op in rolled else (op,))]
    return without_dead_ops(in_running_order(graph.with_ops(ops)))


def roll_microbatches(step: Compilation) -> None:
    """Turns the collectives over time into loops over the micro-batches.

    Input: `step.local`, written as for one micro-batch.
    Output: `step.local`, with a loop for each pass, and no collective over time.
    Example: `all-reduce(f(x))` over time becomes
    `finish-total(microbatches(x, start-total()) {accumulate(total, f(x))})`.
    """
    loop, count = MicrobatchLoop(step.local, step.timed, step.inputs.model), step.sizes[TIME]
    loop.check_depth()
    couplings = set(loop.couplings)
    last = [op for op in loop.accumulations if op.outputs[0] in loop.late and op not in couplings]
    passes = [*prologue_passes(loop), *filter(None, (loop.couplings, last))]
    step.local = roll(
        loop, passes, count, lambda op: step.sharding and step.sharding.gathered_by(op)
    )
    times = "twice, since later work needs a value of the whole batch" if couplings else "once"
    step.notes.append(f"The model runs over {count} micro-batches {times}")
