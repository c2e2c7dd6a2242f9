"""Settles what a `Pipeline` leaves open, and refuses what cannot fit together."""

from collections.abc import Mapping
from dataclasses import dataclass

from autoshard.errors import CouplingError, ShardingError
from autoshard.ir.graph import Op
from autoshard.strategies import Pipeline

_MICROBATCHES_FOR_EACH_STAGE = 4


@dataclass(frozen=True)
class Shape:
    """A pipeline's numbers: stages, chunks on each, and micro-batches."""

    stages: int
    chunks: int
    microbatches: int


def chunks_for_each_stage(pipeline: Pipeline, stages: int) -> int:
    """As given; else as the cuts imply; else two for an interleaved schedule, and one otherwise."""
    chunks = pipeline.chunks
    if isinstance(pipeline.split, Mapping):
        cuts = len(pipeline.split)
        may_interleave = pipeline.schedule == "interleaved" and (cuts + 1) % stages == 0
        chunks = chunks or ((cuts + 1) // stages if may_interleave else 1)
        if cuts + 1 != stages * chunks and not any("*" in path for path in pipeline.split):
            raise wrong_number_of_cuts(cuts, stages, chunks)
    chunks = chunks or (2 if pipeline.schedule == "interleaved" else 1)
    if chunks > 1 and pipeline.schedule in ("1f1b", "zero-bubble"):
        raise ShardingError(
            f"The {pipeline.schedule} schedule runs one chunk on each stage, not {chunks}. Use "
            "schedule='interleaved'."
        )
    return chunks


def wrong_number_of_cuts(cuts: int, stages: int, chunks: int) -> ShardingError:
    return ShardingError(
        f"Pipeline's split makes {cuts} cuts, but {stages} stages of {chunks} chunk(s) each need "
        f"{stages * chunks - 1}. Change the cuts or the axis's size, or set chunks= to interleave."
    )


def microbatch_count(pipeline: Pipeline, stages: int, chunks: int, rows: int) -> int:
    """As given, or the most that divide a device's `rows`, up to four for each stage."""
    limit = _MICROBATCHES_FOR_EACH_STAGE * stages
    counts = (
        [pipeline.microbatches]
        if pipeline.microbatches
        else [n for n in range(1, limit + 1) if rows % n == 0]
    )
    fitting = [count for count in counts if count % stages == 0]
    if pipeline.schedule != "interleaved":
        return (fitting if fitting and chunks > 1 and pipeline.schedule == "auto" else counts)[-1]
    if not fitting:
        raise ShardingError(
            f"An interleaved schedule needs a multiple of {stages} micro-batches, one for each "
            f"stage, but can have only {counts}. Change microbatches= or the batch's size."
        )
    return fitting[-1]


def choose_schedule(
    pipeline: Pipeline, shape: Shape, coupling: Op | None, turn: Op | None
) -> tuple[str, list[str]]:
    """The schedule, and a note if a `coupling` or a `turn` into a third sweep forced it."""
    remedy = ""
    if coupling is not None:
        cause = f"later work needs a value of the whole batch, from {coupling.origin.source}"
        if pipeline.coupling == "exact" and turn is None:
            remedy = ", or coupling='local', which changes results"
    elif turn is not None:
        cause = f"the step goes through the stages again, at {turn.origin.source}"
    elif pipeline.schedule == "auto" and shape.chunks > 1 and shape.microbatches % shape.stages:
        cause = f"interleaving needs a multiple of {shape.stages} micro-batches"
    else:
        automatic = "interleaved" if shape.chunks > 1 else "1f1b"
        return automatic if pipeline.schedule == "auto" else pipeline.schedule, []
    if pipeline.schedule not in ("auto", "gpipe"):
        raise CouplingError(
            f"The {pipeline.schedule} schedule cannot be exact: {cause}. "
            f"Use schedule='gpipe'{remedy}."
        )
    notes = [f"The schedule is gpipe, because {cause}"]
    return "gpipe", notes if pipeline.schedule == "auto" else []
