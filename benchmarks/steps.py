"""A training step of ours beside the hand-sharded ones."""

from collections.abc import Mapping
from typing import Any

import jax

import autoshard as ash
from benchmarks.measure import Scoreboard, compiled_costs, interleaved, seconds
from benchmarks.workloads.baselines import baseline
from benchmarks.workloads.workload import Workload, leaves

ROUNDS = 31


def compare_steps(
    board: Scoreboard,
    title: str,
    job: Workload,
    step: ash.ParallelStep,
    *,
    layout: str,
    style: str,
    limits: Mapping[str, float],
    time_limit: float,
) -> None:
    """Compiled costs against the baseline of `style`, and run time against "constrained"."""
    batch = job.batch(0)
    state = step.init(job.init, batch)
    ours = compiled_costs(step.plan(*state, batch).compile()[0])
    best_state, best = baseline(job, layout, style)
    theirs = compiled_costs(best.compile(best_state, batch))
    for measure, limit in limits.items():
        board.compare(f"{title}: {measure}", ours[measure], style, theirs[measure], limit)

    def timer(run: Any, state: tuple[Any, ...]) -> Any:
        # All outputs of a program become ready together, so the loss stands for the state.
        run(*state, batch)
        jax.block_until_ready([leaves(part) for part in state])
        return lambda: seconds(lambda: run(*state, batch).block_until_ready())

    other_state, other = baseline(job, layout, "constrained")
    times = interleaved({"ours": timer(step, state), "theirs": timer(other, other_state)}, ROUNDS)
    board.compare(
        f"{title}: ms a step", 1e3 * times["ours"], "constrained", 1e3 * times["theirs"], time_limit
    )
