"""Makes a pipeline of a per-device graph that was partitioned over micro-batches."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from autoshard.errors import ShardingError
from autoshard.ir.flops import flops
from autoshard.ir.graph import Graph, Op, Value, without_dead_ops
from autoshard.ir.leaves import Leaf
from autoshard.ir.origin import Phase
from autoshard.passes.microbatch.accumulators import accumulator
from autoshard.passes.microbatch.loops import prologue_passes, roll
from autoshard.passes.microbatch.timeline import Timeline
from autoshard.passes.microbatch.unroll import Unrolled
from autoshard.passes.pipeline import cuts
from autoshard.passes.pipeline.chunks import Chunks
from autoshard.passes.pipeline.options import Shape, choose_schedule
from autoshard.passes.pipeline.programs import StageProgram, early_effects, split_programs
from autoshard.passes.pipeline.remat import check_remats
from autoshard.passes.pipeline.schedules import Orders, Timed, make_orders, simulate
from autoshard.passes.pipeline.stacks import PIECE, Stacked
from autoshard.passes.pipeline.sweeps import find_sweeps
from autoshard.passes.pipeline.waves import assign_stages, find_owners, reductions_of_state
from autoshard.strategies import Pipeline


@dataclass(frozen=True)
class Staged:
    """A step as programs for stages. Inputs and outputs are numbered as in `stacked.graph`.

    Attributes:
        inputs: The values that the programs know the step's inputs as.
        weights: The inputs that are the model's.
        split: Explicit cuts that give these stages, or the user's path of a stack.
        orders: Each stage's tasks.
        timeline: The tasks in the order that every process follows, with simulated times.
    """

    axes: tuple[str, ...]
    shape: Shape
    schedule: str
    split: cuts.Split | str | None
    stacked: Stacked
    programs: list[StageProgram]
    inputs: Sequence[Value]
    weights: Collection[int]
    input_stages: list[int]
    output_stages: list[int]
    orders: Orders
    timeline: list[Timed]
    notes: list[str]


def _piece_of(op: Op) -> Op | None:
    """The scan over one chunk's layers that `op` is, or was in."""
    scan = op.origin.loop if isinstance(op.origin, Unrolled) else op
    return scan if scan is not None and scan.name == "scan" and scan.facts == PIECE else None


def _find_cuts(
    chunks: Chunks, pipeline: Pipeline, shape: Shape
) -> tuple[cuts.Split | str | None, list[int]]:
    forward, count, split = chunks.forward, shape.stages * shape.chunks, pipeline.split
    if not forward.ops:
        raise ShardingError(
            "A pipeline needs a step that runs a model on a batch of two rows or more, and this "
            "one does not. Pad a single row, or name the batch with batch=."
        )
    ends = {_piece_of(op): position + 1 for position, op in enumerate(forward.ops)}
    if pieces := sorted(end for piece, end in ends.items() if piece is not None):
        return split, pieces[: count - 1]
    if isinstance(split, str):
        split = cuts.by_prefix(forward, split, count)
    elif split is None:
        split = cuts.by_cost(forward, count)
    return split, cuts.positions(forward, split, shape.stages, shape.chunks)


def _simulate(programs: Sequence[StageProgram], orders: Orders, count: int) -> list[Timed]:
    tasks = [program for program in programs if program.work]
    costs = {p.work: 1.0 + sum(map(flops, p.graph.ops)) for p in tasks if p.work}
    needs = {p.work: {s.work for s in p.sources.values() if s.work} for p in tasks if p.work}
    return simulate(orders, costs, needs, count)


def make_stages(
    graph: Graph,
    timed: Collection[Value],
    stacked: Stacked,
    weights: Collection[int],
    pipeline: Pipeline,
    shape: Shape,
    kept_on: Mapping[int, int],
    bypassed: Collection[int],
) -> Staged:
    """Cuts `graph` into stages.

    Args:
        weights: The inputs that are the model's.
        kept_on: The stages that earlier plans keep some inputs on.
        bypassed: The outputs that no program need make.
    """
    leaves: dict[Value, Leaf] = {graph.inputs[i]: stacked.leaves[i] for i in weights}
    stages, last = shape.stages, shape.stages * shape.chunks - 1
    timeline = Timeline(graph, timed, leaves)
    graph = roll(timeline, prologue_passes(timeline), shape.microbatches)
    timeline = Timeline(graph, timed, leaves)
    timeline.check_one_round()
    updates = {
        graph.outputs[o]: graph.inputs[i] for o, i in stacked.carried.items() if i in weights
    }
    owners = find_owners(
        timeline, {new: old for new, old in updates.items() if new in timeline.late}
    )
    chunks = Chunks(timeline, leaves, set(owners.values()))
    split, positions = _find_cuts(chunks, pipeline, shape)
    gradients = {
        s: owners[s.outputs[0]]
        for s in timeline.sinks
        if s.outputs[0] in owners and s.origin.phase is Phase.BACKWARD
    }
    chunks.assign(positions, gradients)
    check_remats(graph, chunks)
    sweeps = find_sweeps(timeline, chunks.chunk_of, last)
    coupling = next(iter(timeline.couplings), None)
    schedule, notes = choose_schedule(pipeline, shape, coupling, sweeps.turn)
    if schedule == "zero-bubble":
        sweeps.put_off_weight_gradients(timeline)
    # Losses that nothing returns have shown the way through the stages, and can go now.
    outputs = tuple(value for i, value in enumerate(graph.outputs) if i not in bypassed)
    live = set(without_dead_ops(Graph(graph.inputs, graph.ops, outputs)).ops)
    work = {op: task for op, task in sweeps.work.items() if op in live and op in chunks.chunk_of}

    homes = {
        weight: min(chunks.users[weight]) % stages for weight in leaves if chunks.users[weight]
    }
    homes |= {graph.inputs[index]: stage for index, stage in kept_on.items()}
    homes |= {
        graph.inputs[i]: stage
        for parts in stacked.inputs
        if len(parts) > 1
        for stage, i in enumerate(parts)
    }
    accumulators = {
        sink: accumulator(sink, shape.microbatches) for sink in timeline.sinks if sink in live
    }
    adding = {each: sweeps.work[sink] for sink, each in accumulators.items()}
    ops = [new for op in graph.ops for new in accumulators.get(op, (op,))]
    elsewhere = timeline.repeated.union(early_effects(timeline))
    once = [op for op in ops if op.name not in ("start", "accumulate") and op not in elsewhere]
    totals = {each.add.outputs[0]: task[1] % stages for each, task in adding.items()}
    owned = {value: homes[owner] for value, owner in owners.items() if owner in homes}
    readers = chunks.first_readers()
    # Optimizer state lives where its update runs, and only then can its own sums be placed.
    for _ in range(2):
        late_stages = assign_stages(
            once, totals, owned, stages - 1, reductions_of_state(timeline, homes)
        )
        made_on = {value: stage for op, stage in late_stages.items() for value in op.outputs}
        for position, index in stacked.carried.items():
            reader = readers.get(graph.inputs[index], 0) % stages
            homes.setdefault(graph.inputs[index], made_on.get(graph.outputs[position], reader))
    output_stages = [
        homes[graph.inputs[stacked.carried[position]]]
        if position in stacked.carried
        else made_on.get(value, stages - 1)
        for position, value in enumerate(graph.outputs)
    ]
    wanted = [
        None if position in bypassed else stage for position, stage in enumerate(output_stages)
    ]
    programs = split_programs(
        timeline, ops, work, adding, sweeps.first_pass, late_stages, homes, wanted, stages
    )
    for program in sorted(programs, key=lambda program: program.stage):
        for value in program.graph.inputs:
            homes.setdefault(value, program.stage)
    input_stages = [homes.get(value, 0) for value in graph.inputs]
    orders = make_orders(schedule, stages, shape.chunks, shape.microbatches, sweeps.count)
    return Staged(
        pipeline.axes,
        shape,
        schedule,
        split,
        stacked,
        programs,
        graph.inputs,
        weights,
        input_stages,
        output_stages,
        orders,
        _simulate(programs, orders, shape.microbatches),
        notes,
    )
