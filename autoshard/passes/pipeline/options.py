"""Settles what a `Pipeline` leaves open, and refuses what cannot fit together."""

from collections.abc import Mapping

from autoshard.errors import CouplingError, ShardingError
from autoshard.ir.graph import Op
from autoshard.ir.placement import divides, padded
from autoshard.ir.schedules import (
    SCHEDULES,
    GPipe,
    Interleaved,
    OneForwardOneBackward,
    PipelineShape,
    Schedule,
)
from autoshard.strategies import Pipeline

_MICROBATCHES_FOR_EACH_STAGE = 4
"""With so many, filling and draining take under a fifth of the step."""


def chunks_for_each_stage(pipeline: Pipeline, stages: int) -> int:
    """How many chunks a stage runs.

    As given; else as the cuts imply, for a schedule of several; else the schedule's own.
    """
    chunks, schedule = pipeline.chunks, SCHEDULES.get(pipeline.schedule)
    usual = schedule.chunks if schedule else 1
    if isinstance(pipeline.split, Mapping):
        cuts = len(pipeline.split)
        chunks = chunks or ((cuts + 1) // stages if usual > 1 and (cuts + 1) % stages == 0 else 1)
        if cuts + 1 != stages * chunks and not any("*" in path for path in pipeline.split):
            raise wrong_number_of_cuts(cuts, stages, chunks)
    chunks = chunks or usual
    if schedule and chunks != usual and not schedule.takes_any_chunks:
        raise ShardingError(
            f"The {schedule.name} schedule runs {f'{usual} chunks' if usual > 1 else 'one chunk'} "
            f"on each stage, not {chunks}. Use schedule='interleaved'."
        )
    return chunks


def with_several_chunks(pipeline: Pipeline) -> Schedule:
    """The schedule that the pipeline would take if its stages had several chunks."""
    return SCHEDULES.get(pipeline.schedule, SCHEDULES[Interleaved.name])


def wrong_number_of_cuts(cuts: int, stages: int, chunks: int) -> ShardingError:
    return ShardingError(
        f"Pipeline's split makes {cuts} cuts, but {stages} stages of {chunks} chunk(s) each need "
        f"{stages * chunks - 1}. Change the cuts or the axis's size, or set chunks= to interleave."
    )


def microbatch_count(pipeline: Pipeline, stages: int, chunks: int, rows: int) -> int:
    """How many micro-batches the pipeline runs.

    As given, or the most that divide a device's `rows`, up to four for each stage. If too few do,
    it is the number that is quickest with padded rows.
    """
    schedule = SCHEDULES.get(pipeline.schedule)
    needs_groups = schedule is not None and schedule.works_in_groups
    if count := pipeline.microbatches:
        if schedule and needs_groups and count % stages:
            raise ShardingError(
                f"The {schedule.name} schedule needs a multiple of {stages} micro-batches, one for "
                f"each stage, but has {count}. Change microbatches=."
            )
        return count
    counts = range(1, _MICROBATCHES_FOR_EACH_STAGE * stages + 1)
    dividing = [count for count in counts if divides(rows, count)]
    in_groups = [count for count in dividing if count % stages == 0]
    if in_groups and (needs_groups or (schedule is None and chunks > 1)):
        return in_groups[-1]
    if not needs_groups and dividing[-1] >= min(rows, stages):
        return dividing[-1]
    allowed = [count for count in counts if count % stages == 0 or not needs_groups]
    return min(allowed, key=lambda count: (count + stages - 1) * padded(rows, count) // count)


def choose_schedule(
    pipeline: Pipeline, shape: PipelineShape, coupling: Op | None, turn: Op | None
) -> tuple[Schedule, list[str]]:
    """The schedule, and a note if a `coupling` or a `turn` into a third traversal forced it."""
    given, remedy = SCHEDULES.get(pipeline.schedule), ""
    if coupling is not None:
        cause = f"later work needs a value of the whole batch, from {coupling.origin.source}"
        if pipeline.coupling == "exact" and turn is None:
            remedy = ", or coupling='local', which changes results"
    elif turn is not None:
        cause = f"the step goes through the stages again, at {turn.origin.source}"
    elif given is None and shape.chunks > 1 and shape.microbatches % shape.stages:
        cause = f"interleaving needs a multiple of {shape.stages} micro-batches"
    else:
        return given or (Interleaved() if shape.chunks > 1 else OneForwardOneBackward()), []
    if given is None:
        return GPipe(), [f"The schedule is gpipe, because {cause}"]
    if not given.takes_any_traversals:
        raise CouplingError(
            f"The {pipeline.schedule} schedule cannot be exact: {cause}. "
            f"Use schedule='gpipe'{remedy}."
        )
    return given, []
