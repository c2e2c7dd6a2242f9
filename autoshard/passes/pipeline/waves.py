"""Gives each operation after the micro-batches its stage and its wave.

An update runs where its parameter lives. Whenever a value crosses stages, as the parts of a
global norm or of a tied gradient do, a new wave of programs begins. Arithmetic on scalars gets no
stage: each stage that needs a global norm adds it up for itself.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from autoshard.ir.flops import PRODUCTS
from autoshard.ir.graph import Op, Value
from autoshard.passes.microbatch.timeline import Timeline, is_sink


def find_owners(timeline: Timeline, updates: Mapping[Value, Value]) -> dict[Value, Value]:
    """For the values between a gradient and a new weight, the weight. Scalars have none.

    Args:
        updates: For each new weight, the old one.
    """
    owners = dict(updates)
    for op in reversed(timeline.graph.ops):
        owner = next((owners[value] for value in op.outputs if value in owners), None)
        if owner is not None and not is_sink(op) and op not in timeline.repeated:
            for value in op.inputs:
                if value in timeline.late and math.prod(value.shape) > 1:
                    owners.setdefault(value, owner)
    return owners


def reductions_of_state(timeline: Timeline, homes: Mapping[Value, int]) -> dict[Op, int]:
    """Where to sum up state that no micro-batch touches, as for a norm: where it lies."""
    lies_on, stages = {value: stage for value, stage in homes.items() if value.shape}, {}
    for op in timeline.graph.ops:
        sources = [(value.nbytes, lies_on[value]) for value in op.inputs if value in lies_on]
        if sources and op not in timeline.serving and timeline.late.isdisjoint(op.outputs):
            if op.name.startswith("reduce_") or op.name in PRODUCTS or op.effectful:
                stages[op] = max(sources)[1]
            else:
                lies_on |= dict.fromkeys(op.outputs, max(sources)[1])
    return stages


def assign_stages(
    ops: Sequence[Op],
    totals: Mapping[Value, int],
    homes: Mapping[Value, int],
    last: int,
    fixed: Mapping[Op, int],
) -> dict[Op, int]:
    """The stage of each of `ops` that does not float.

    Args:
        totals: The stage of each finished accumulator.
        homes: The stage of each value that has an owner.
    """
    stage_of, stages = dict(totals), {}
    for op in ops:
        placed = [value for value in op.inputs if value in stage_of]
        if op in fixed:
            stage = fixed[op]
        elif placed and placed[0] in totals:
            stage = totals[placed[0]]
        elif op.effectful or any(math.prod(value.shape) != 1 for value in placed):
            largest = max(((v.nbytes, stage_of[v]) for v in placed), default=(0, last))[1]
            stage = next((homes[value] for value in op.outputs if value in homes), largest)
        else:
            continue
        stages[op] = stage
        stage_of |= dict.fromkeys(op.outputs, stage)
    return stages


def count_waves(
    ops: Sequence[Op], stages: Mapping[Op, int], wanted: Collection[tuple[Value, int]]
) -> dict[Op, int]:
    """For the placed operations that the `wanted` (value, stage) need: how many waves follow.

    Each runs as late as it can, so that there are few programs.
    """
    needs: dict[Value, dict[int, int]] = defaultdict(dict)
    for value, stage in wanted:
        needs[value][stage] = 0
    waves = {}
    for op in reversed(ops):
        users = [need for value in op.outputs for need in needs[value].items()]
        if op in stages and (users or op.effectful):
            waves[op] = max((wave + (stage != stages[op]) for stage, wave in users), default=0)
            users = [(stages[op], waves[op])]
        for value in op.inputs:
            for stage, wave in users:
                needs[value][stage] = max(wave, needs[value].get(stage, 0))
    return waves
