"""Splits a loop or a cond in two: a head for each micro-batch, and a tail that runs once.

What it does with a sum over the batch, and its effects, can't repeat for each micro-batch. If no
per-example work waits for them, they can follow in a loop or cond of their own.
"""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.operations import fill_zeros
from autoshard.ir.pruning import inputs_read
from autoshard.ir.rewriting import copied, without_dead_ops


def _once(op: Op) -> Op:
    """Marks control flow that time must not split."""
    return op.map_regions(copied).marked(runs_once=True, is_chunk=False)


@dataclass
class Tail:
    """Operations of a scan's or a cond's regions, and the values that only they may have."""

    ops: set[Op]
    values: set[Value]


def find_tail(op: Op, first: Collection[Op], inputs: Collection[Value]) -> Tail:
    """All in the regions that follows from the `first` operations, or from these inputs."""
    tail = Tail(set(first), set(inputs))
    while True:
        for inner in (inner for region in op.regions for inner in region.ops):
            if inner in tail.ops or not tail.values.isdisjoint(inner.inputs):
                tail.ops.add(inner)
                tail.values.update(inner.outputs)
        if op.name == "cond":
            return tail
        body, start = op.regions[0], op.params["constants"]
        carries = zip(body.inputs[start:], body.outputs[: op.params["carried"]], strict=False)
        if (found := {now for now, then in carries if then in tail.values}) <= tail.values:
            return tail
        tail.values |= found


def _part(
    scan: Op,
    ops: Sequence[Op],
    slots: Sequence[int],
    rows: Sequence[tuple[Value, Value]],
    stacks: Sequence[tuple[Value, Value]],
) -> Op:
    """A scan of some of the body, with the carries at `slots`.

    Args:
        rows: Further stacked operands, each with the value of its row.
        stacks: Its stacked results, likewise.
    """
    (body,), start, carried = scan.regions, scan.params["constants"], scan.params["carried"]
    results = [*((scan.outputs[slot], body.outputs[slot]) for slot in slots), *stacks]
    used = {row for _, row in results}.union(*(op.inputs for op in ops))
    given = list(zip(scan.inputs, body.inputs, strict=True))
    constants = [pair for pair in given[:start] if pair[1] in used]
    sliced = [pair for pair in (*given[start + carried :], *rows) if pair[1] in used]
    operands = [*constants, *(given[start + slot] for slot in slots), *sliced]
    region = Graph(tuple(v for _, v in operands), tuple(ops), tuple(v for _, v in results))
    return dataclasses.replace(
        scan,
        inputs=tuple(value for value, _ in operands),
        outputs=tuple(value for value, _ in results),
        params={**scan.params, "constants": len(constants), "carried": len(slots)},
        regions=(region,),
        effectful=any(op.effectful for op in ops),
    )


def _split_scan(scan: Op, tail: Tail) -> list[Op]:
    """The head stacks what the tail reads of it."""
    (body,), start, carried = scan.regions, scan.params["constants"], scan.params["carried"]
    head_ops = [op for op in body.ops if op not in tail.ops]
    tail_ops = [op for op in body.ops if op in tail.ops]
    carries = [slot for slot in range(carried) if body.inputs[start + slot] in tail.values]
    head_slots = [slot for slot in range(carried) if slot not in carries]
    of_head = {body.inputs[start + slot] for slot in head_slots}
    of_head.update(value for op in head_ops for value in op.outputs)
    stacks = list(zip(scan.outputs[carried:], body.outputs[carried:], strict=True))
    head_stacks = [pair for pair in stacks if pair[1] not in tail.values]
    stacked = {row: stack for stack, row in head_stacks}
    read = [value for op in tail_ops for value in op.inputs]
    for value in (*read, *(body.outputs[slot] for slot in carries)):
        if value in of_head and value not in stacked:
            stacked[value] = value.like((scan.params["length"], *value.shape))
            head_stacks.append((stacked[value], value))
    handed = [(stack, row) for row, stack in stacked.items() if row in of_head]
    tail_stacks = [pair for pair in stacks if pair[1] in tail.values]
    return [
        _part(scan, head_ops, head_slots, (), head_stacks),
        _once(_part(scan, tail_ops, carries, handed, tail_stacks)),
    ]


def _cond_of(
    cond: Op, operands: Sequence[Value], regions: Sequence[Graph], results: Sequence[Value]
) -> Op:
    """Takes only those of the `operands` that a region reads."""
    kept = sorted(inputs_read(regions))
    return dataclasses.replace(
        cond,
        inputs=(cond.inputs[0], *(operands[i] for i in kept)),
        outputs=tuple(results),
        regions=tuple(
            copied(Graph(tuple(r.inputs[i] for i in kept), r.ops, r.outputs)) for r in regions
        ),
        effectful=any(op.effectful for region in regions for op in region.ops),
    )


def _split_cond(cond: Op, tail: Tail) -> list[Op]:
    """The head returns what any branch's tail reads of it, with zeros for the other branches."""
    positions = range(len(cond.outputs))
    late = [i for i in positions if any(r.outputs[i] in tail.values for r in cond.regions)]
    early = [i for i in positions if i not in late]
    handed: dict[Value, Graph] = {}
    for region in cond.regions:
        read = {v for op in region.ops if op in tail.ops for v in op.inputs}
        read.update(region.outputs[i] for i in late)
        made = (v for op in region.ops if op not in tail.ops for v in op.outputs)
        handed |= {value: region for value in made if value in read}
    heads, tails = [], []
    for region in cond.regions:
        fillers = [fill_zeros(v, cond.origin) for v, own in handed.items() if own is not region]
        ops = (*(op for op in region.ops if op not in tail.ops), *fillers)
        heads.append(Graph(region.inputs, ops, (*(region.outputs[i] for i in early), *handed)))
        ops = tuple(op for op in region.ops if op in tail.ops)
        tails.append(Graph((*region.inputs, *handed), ops, tuple(region.outputs[i] for i in late)))
    between = [value.like() for value in handed]
    operands = cond.inputs[1:]
    return [
        _cond_of(cond, operands, heads, [*(cond.outputs[i] for i in early), *between]),
        _once(_cond_of(cond, [*operands, *between], tails, [cond.outputs[i] for i in late])),
    ]


def split(op: Op, tail: Tail) -> list[Op]:
    """The head and the tail of a scan or a cond."""
    return _split_cond(op, tail) if op.name == "cond" else _split_scan(op, tail)


def _without_effects(op: Op) -> Op | None:
    """A copy that has no effects, or None if its results depend on one's."""
    if not op.effectful:
        return op
    regions = []
    for region in op.regions:
        kept, needed = [], set(region.outputs)
        for inner in reversed(region.ops):
            if not needed.isdisjoint(inner.outputs):
                if (pure := _without_effects(inner)) is None:
                    return None
                kept.append(pure)
                needed.update(inner.inputs)
        regions.append(region.with_ops(reversed(kept)))
    is_open = regions and op.name != "shard_map"
    return dataclasses.replace(op, regions=tuple(regions), effectful=False) if is_open else None


def _only_effects(op: Op) -> Op:
    """A loop or branch with no more operands and carries than its effects need."""
    if op.name == "cond":
        regions = [without_dead_ops(Graph(r.inputs, r.ops, ())) for r in op.regions]
        return op.rewired(op.inputs, (), tuple(regions))
    *tests, body = op.regions
    start, carried = op.params["constants"], op.params["carried"]
    slots: list[int] = []
    while True:
        pruned = Graph(body.inputs, body.ops, tuple(body.outputs[slot] for slot in slots))
        regions = [*tests, without_dead_ops(pruned)]
        kept = sorted(inputs_read(regions))
        needed = sorted({*slots, *(i - start for i in kept if start <= i < start + carried)})
        if needed == slots:
            break
        slots = needed
    kept = sorted({*kept, *(start + slot for slot in slots)})
    counts = {"constants": sum(i < start for i in kept), "carried": len(slots)}
    return dataclasses.replace(
        op,
        inputs=tuple(op.inputs[i] for i in kept),
        outputs=tuple(op.outputs[slot].like() for slot in slots),
        params={**op.params, **counts},
        regions=tuple(Graph(tuple(r.inputs[i] for i in kept), r.ops, r.outputs) for r in regions),
    )


def split_off_effects(op: Op) -> list[Op] | None:
    """A copy for the results and one for the effects, which computes again what those need."""
    pure = _without_effects(op)
    if pure is None:
        return None
    return [pure, _once(_only_effects(op)).marked(is_rerun=True)]
