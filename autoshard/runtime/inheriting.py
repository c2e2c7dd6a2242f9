"""Adapts the strategies that placed some state, for a later plan that reads it where it lies."""

import dataclasses
from collections.abc import Sequence

from autoshard.ir.placement import AxisSizes, group_size
from autoshard.passes.pipeline.options import chunks_for_each_stage
from autoshard.passes.pipeline.stages import Staged
from autoshard.strategies import FSDP, ExpertParallel, Pipeline, Schedule, Strategy, TensorParallel


def with_cuts(strategies: Sequence[Strategy], staged: Staged | None) -> list[Strategy]:
    """A pipeline that was left to find its own cuts keeps those of an earlier plan."""
    return [
        dataclasses.replace(s, split=staged.split, chunks=s.chunks or staged.shape.chunks)
        if staged and isinstance(s, Pipeline) and s.split is None
        else s
        for s in strategies
    ]


def for_reuse(
    strategies: Sequence[Strategy], sizes: AxisSizes, *, is_placed: bool
) -> list[Strategy]:
    """Once the state `is_placed`, its placements stand in for annotations by name."""
    reused: list[Strategy] = []
    for strategy in strategies:
        is_unnamed = isinstance(strategy, TensorParallel) and not strategy.has_names
        if isinstance(strategy, FSDP):  # Its units may name modules that this step lacks.
            reused.append(dataclasses.replace(strategy, units=None))
        elif isinstance(strategy, Pipeline):  # This step's batch may divide otherwise.
            chunks = chunks_for_each_stage(strategy, group_size(strategy.axes, sizes))
            schedule: Schedule = "gpipe" if chunks > 1 else "auto"
            reused.append(
                dataclasses.replace(strategy, microbatches=None, chunks=chunks, schedule=schedule)
            )
        elif not is_placed or is_unnamed or isinstance(strategy, ExpertParallel):
            reused.append(strategy)
    return reused
