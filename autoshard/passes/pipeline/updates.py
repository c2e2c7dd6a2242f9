"""Gives each operation after the micro-batches its stage and its superstep.

An update runs where its parameter lives. Whenever a value crosses stages, as the parts of a
global norm or of a tied gradient do, a new superstep of programs begins. Arithmetic on scalars
gets no stage: each stage that needs a global norm adds it up for itself.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from autoshard.ir.flops import PRODUCTS
from autoshard.ir.graph import Op, Value
from autoshard.passes.microbatch.repetition import MicrobatchLoop, is_accumulation


def find_owners(loop: MicrobatchLoop, updates: Mapping[Value, Value]) -> dict[Value, Value]:
    """For the values between a gradient and a new weight, the weight. Scalars have none.

    Args:
        updates: For each new weight, the old one.
    """
    owners = dict(updates)
    for op in reversed(loop.graph.ops):
        owner = next((owners[value] for value in op.outputs if value in owners), None)
        if owner is not None and not is_accumulation(op) and op not in loop.repeated:
            for value in op.inputs:
                if value in loop.late and value.size > 1:
                    owners.setdefault(value, owner)
    return owners


def reductions_of_state(loop: MicrobatchLoop, homes: Mapping[Value, int]) -> dict[Op, int]:
    """Where to sum up state that no micro-batch touches, as for a norm: where it lies."""
    lies_on, stages = {value: stage for value, stage in homes.items() if value.shape}, {}
    for op in loop.graph.ops:
        sources = [(value.nbytes, lies_on[value]) for value in op.inputs if value in lies_on]
        if sources and op not in loop.serving and loop.late.isdisjoint(op.outputs):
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
        elif op.effectful or any(value.size != 1 for value in placed):
            largest = max(((v.nbytes, stage_of[v]) for v in placed), default=(0, last))[1]
            stage = next((homes[value] for value in op.outputs if value in homes), largest)
        else:
            continue
        stages[op] = stage
        stage_of |= dict.fromkeys(op.outputs, stage)
    return stages


def count_supersteps(
    ops: Sequence[Op], stages: Mapping[Op, int], wanted: Collection[tuple[Value, int]]
) -> dict[Op, int]:
    """For the placed operations that the `wanted` (value, stage) need: how many supersteps follow.

    Each runs as late as it can, so that there are few programs.
    """
    needs: dict[Value, dict[int, int]] = defaultdict(dict)
    for value, stage in wanted:
        needs[value][stage] = 0
    supersteps = {}
    for op in reversed(ops):
        users = [need for value in op.outputs for need in needs[value].items()]
        if op in stages and (users or op.effectful):
            supersteps[op] = max(
                (superstep + (stage != stages[op]) for stage, superstep in users), default=0
            )
            users = [(stages[op], supersteps[op])]
        for value in op.inputs:
            for stage, superstep in users:
                needs[value][stage] = max(superstep, needs[value].get(stage, 0))
    return supersteps
