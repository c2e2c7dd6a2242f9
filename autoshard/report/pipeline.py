"""What a plan says of a pipeline's stages, schedule and transfers."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from autoshard.ir.collectives import Move
from autoshard.ir.flops import flops
from autoshard.ir.printer import format_type
from autoshard.passes.pipeline.programs import FINISH, StageProgram
from autoshard.passes.pipeline.schedules import Timed, idle_share
from autoshard.passes.pipeline.script import Send
from autoshard.passes.pipeline.stages import Staged
from autoshard.report.traffic import Collective


@dataclass(frozen=True)
class Stage:
    """For one device of a stage, in one step.

    Attributes:
        parameters: The names of the weights that it stores, in whole or for its layers.
        flops: An estimate from shapes.
        transfer_bytes: What it sends to other stages.
    """

    parameters: tuple[str, ...]
    parameter_bytes: int
    flops: int
    transfer_bytes: int


@dataclass(frozen=True)
class PipelinePlan:
    """Times are simulated from FLOPs, with transfers taken as free.

    Attributes:
        chunks: How many each stage runs.
        timeline: Each task, with its start and end.
        idle_share: The part of the stages' time in which they wait for each other.
    """

    schedule: str
    microbatches: int
    chunks: int
    stages: tuple[Stage, ...]
    timeline: tuple[Timed, ...]
    idle_share: float


def runs_of(program: StageProgram, staged: Staged) -> int:
    return staged.shape.microbatches if program.work else 1


def read_transfers(staged: Staged, sends: Iterable[Send], definition: str) -> list[Collective]:
    """Each value that a stage sends, given every send of a step."""
    names = {
        value: leaf.name for value, leaf in zip(staged.inputs, staged.stacked.leaves, strict=True)
    }
    origins = {
        v: op.origin for program in staged.programs for op in program.ops for v in op.outputs
    }
    transfers = []
    sent = Counter(
        (s.sender, s.source, s.target, value, bool(s.results)) for s in sends for value in s.values
    )
    for (sender, source, target, value, is_result), count in sent.items():
        what = f"{format_type(value)} from {sender.name}" if sender else names[value]
        origin = origins.get(value)
        where = (origin.source, origin.module) if origin and origin.traceback else (definition, "")
        reason = f"stage {source} sends {what} to stage {target}"
        reason += ", so that every process can read that result" * is_result
        size = value.nbytes
        transfers.append(
            Collective(
                Move.PERMUTE.value,
                staged.axes,
                size,
                count,
                size * count,
                *where,
                reason,
                False,
                source,
            )
        )
    return transfers


def read_pipeline(staged: Staged, transfers: Iterable[Collective]) -> PipelinePlan:
    sent: Counter[int | None] = Counter()
    for transfer in transfers:
        sent[transfer.stage] += transfer.sent_bytes
    used = {
        value
        for program in staged.programs
        if program.part != FINISH
        for value in program.graph.inputs
    }
    stages = []
    for stage in range(staged.shape.stages):
        held = [
            i
            for i in staged.weights
            if staged.input_stages[i] == stage and staged.inputs[i] in used
        ]
        work = sum(
            runs_of(p, staged) * sum(map(flops, p.graph.ops))
            for p in staged.programs
            if p.stage == stage
        )
        names = tuple(staged.stacked.leaves[index].name for index in held)
        stages.append(
            Stage(names, sum(staged.inputs[index].nbytes for index in held), work, sent[stage])
        )
    shape, timeline = staged.shape, tuple(staged.timeline)
    return PipelinePlan(
        staged.schedule,
        shape.microbatches,
        shape.chunks,
        tuple(stages),
        timeline,
        idle_share(timeline, shape.stages),
    )
