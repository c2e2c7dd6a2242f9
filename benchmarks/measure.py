"""Interleaved timing, compiled costs, and a table of ratios against their targets."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax

import autoshard as ash
from benchmarks.workloads import costs


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def interleaved(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of each timer. They take turns, so that a busy machine slows them alike."""
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for turn in range(rounds):
        for name in list(timers)[:: -1 if turn % 2 else 1]:
            samples[name].append(timers[name]())
    return {name: statistics.median(times) for name, times in samples.items()}


def compiled_costs(compiled: jax.stages.Compiled) -> dict[str, float]:
    """For one device."""
    traffic = costs.collectives(compiled.as_text())
    return {
        "MB sent": sum(kind.sent for kind in traffic.values()) / 1e6,
        "MB of memory": costs.memory(compiled)["total"] / 1e6,
        "GFLOP": compiled.cost_analysis()["flops"] / 1e9,
    }


@dataclass
class Scoreboard:
    misses: list[str] = field(default_factory=list)

    def compare(
        self, measure: str, ours: float, baseline: str, theirs: float, limit: float
    ) -> None:
        ratio = ours / theirs
        verdict = "ok" if ratio <= limit else "MISSED"
        print(
            f"{measure:<42} {ours:8.2f}  {baseline:<12} {theirs:8.2f}  {ratio:6.3f}x  "
            f"(at most {limit}x) {verdict}",
            flush=True,
        )
        if ratio > limit:
            self.misses.append(measure)


def run_sections(sections: Mapping[str, Callable[[Scoreboard], None]]) -> None:
    """Runs those named on the command line, or all, and exits with 1 if a target is missed."""
    ash.simulate(8)
    print(f"jax {jax.__version__}")
    board = Scoreboard()
    for name in sys.argv[1:] or sections:
        sections[name](board)
    sys.exit(bool(board.misses))
