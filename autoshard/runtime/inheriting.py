"""Adapts the strategies that placed some state, for a later plan that reads it where it lies."""

import dataclasses
from collections.abc import Sequence

from autoshard.ir.placement import AxisSizes
from autoshard.passes.handlers import handler_for
from autoshard.passes.pipeline.staged import Staged
from autoshard.strategies import Pipeline, Strategy


def with_cuts(strategies: Sequence[Strategy], staged: Staged | None) -> list[Strategy]:
    """Gives a pipeline that was left to find its own cuts those of an earlier plan."""
    return [
        dataclasses.replace(s, split=staged.split, chunks=s.chunks or staged.shape.chunks)
        if staged and isinstance(s, Pipeline) and s.split is None
        else s
        for s in strategies
    ]


def for_reuse(
    strategies: Sequence[Strategy], sizes: AxisSizes, *, is_placed: bool
) -> list[Strategy]:
    """What each strategy's handler leaves of it."""
    reused = (handler_for(strategy).for_reuse(sizes, is_placed) for strategy in strategies)
    return [strategy for strategy in reused if strategy is not None]
