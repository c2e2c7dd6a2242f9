"""Compiles the reference Llama with XLA's real H100 and TPU v5p compilers. Nothing is run.

It needs the `cuda` and `tpu` extras, and no accelerator. A TPU program takes minutes to compile.

Usage: python -m benchmarks.accelerators [h100] [tpu-v5p] [planning]
"""

import dataclasses
import functools
import resource
import time
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from autoshard.trainer.job import train_step
from benchmarks.measure import Scoreboard, run_sections
from benchmarks.virtual_jobs import LAYOUTS, SHARDED, Job, llama
from benchmarks.workloads import costs

TOLERANCES = {"h100": 0.15, "tpu-v5p": 0.25}


def cpu_seconds(function: Callable[[], Any]) -> tuple[float, Any]:
    """Of all this process's threads, which other processes hardly change."""
    start = time.process_time()
    result = function()
    return time.process_time() - start, result


def compile_job(job: Job, chip: str) -> tuple[float, float, float]:
    """Estimated and compiled megabytes, and the seconds that compiling took."""
    plan = job.plan(chip)
    seconds, programs = cpu_seconds(plan.compile)
    compiled = max(costs.memory(program)["total"] for program in programs)
    return plan.peak_bytes / 1e6, compiled / 1e6, seconds


def compile_layouts(chip: str, board: Scoreboard) -> None:
    for name, job in LAYOUTS.items():
        label = f"{chip}, {name}"
        estimated, compiled, seconds = compile_job(job, chip)
        if "pp" in job.mesh:  # No one program's figure has what a stage keeps between programs.
            print(f"{label}: compiled in {seconds:.0f} s", flush=True)
            continue
        error = estimated / compiled - 1
        is_near = abs(error) <= TOLERANCES[chip]
        print(
            f"{label:<42} {estimated:8.0f} MB estimated, {compiled:8.0f} compiled  {error:+4.0%}  "
            f"{'ok' if is_near else 'MISSED'}",
            flush=True,
        )
        board.misses += [] if is_near else [label]
        if job.strategies == [SHARDED] and not job.options:
            _, theirs, their_seconds = compile_job(dataclasses.replace(job, lowering="jit"), chip)
            board.compare(f"{label}: MB", compiled, '"jit"', theirs, 1.05)
            board.compare(f"{label}: s to compile", seconds, '"jit"', their_seconds, 1.5)


def planning(board: Scoreboard) -> None:
    """Llama 70B with unrolled layers, up to its estimates, against tracing the same step."""
    jobs = {
        chips: Job({"dp": chips}, [SHARDED], chips, 8192, llama(80, 8192, 28_672))
        for chips in (256, 8192)
    }
    *state, batch = jobs[256].arguments()
    graphdef, arrays = nnx.split(state)

    def pure(arrays: Any, batch: Any) -> Any:
        objects = nnx.merge(graphdef, arrays)
        return train_step(*objects, batch), nnx.state(objects)

    traced, _ = cpu_seconds(lambda: jax.make_jaxpr(pure)(arrays, batch))
    for chips, job in jobs.items():
        arguments = job.arguments()
        jax.clear_caches()
        planned, _ = cpu_seconds(lambda j=job, a=arguments: j.step("tpu-v5p").plan(*a).peak_bytes)
        board.compare(f"planning for {chips} chips, s", planned, "make_jaxpr", traced, 4)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    board.compare("planning, GB of host memory", gigabytes, "allowed", 4, 1)


if __name__ == "__main__":
    chips = {chip: functools.partial(compile_layouts, chip) for chip in TOLERANCES}
    run_sections({"planning": planning, **chips})  # First, since the compilers take memory too.
