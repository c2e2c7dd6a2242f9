"""Jobs of several local processes over gloo, on the "bench" Llama.

Usage: python -m benchmarks.multihost [fsdp] [stages]
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

import autoshard as ash
from benchmarks.measure import Scoreboard, interleaved, run_sections, seconds
from benchmarks.workloads import llama
from benchmarks.workloads.baselines import baseline
from benchmarks.workloads.workload import leaves

JOB = llama.workload("bench")
MICROBATCHES = 8
STEPS_A_ROUND = 3


def _timer(step: Callable[..., Any], state: tuple[Any, ...], batch: Any) -> Callable[[], float]:
    """Seconds a step, from when all processes are ready until all have finished."""

    def train() -> None:
        for _ in range(STEPS_A_ROUND):
            step(*state, batch)
        jax.block_until_ready([leaves(part) for part in state])
        multihost_utils.sync_global_devices("timed")

    train()
    return lambda: seconds(train) / STEPS_A_ROUND


def _fsdp_worker() -> dict[str, float]:
    mesh, batch = ash.make_mesh({"dp": 8}), JOB.batch(0)
    other_state, other = baseline(JOB, "fsdp8", "constrained")
    placed = jax.device_put(batch, other.batch_sharding)  # Or each call would compare copies.
    first_loss = other(*other_state, placed)
    timers = {"theirs": _timer(other, other_state, placed)}
    for name, reshards in (("ours", True), ("kept", False)):
        strategy = ash.FSDP("dp", reshard_after_forward=reshards)
        step = ash.parallelize(mesh, strategy, donate_argnums=(0, 1))(JOB.step)
        index, count = step.data_shard()
        rows = ash.local_batch({key: np.split(x, count)[index] for key, x in batch.items()})
        state = step.init(JOB.init, rows)
        np.testing.assert_allclose(step(*state, rows), first_loss, rtol=1e-4)
        timers[name] = _timer(step, state, rows)
    return interleaved(timers, 7)


def _stages_worker() -> dict[str, float]:
    """Process 0 also runs the whole model alone, while the other one waits."""
    batch, donate = JOB.batch(0), {"donate_argnums": (0, 1)}
    pipeline = ash.Pipeline("pp", microbatches=MICROBATCHES)
    step = ash.parallelize(ash.make_mesh({"pp": 2}), pipeline, **donate)(JOB.step)
    timers = {"ours": _timer(step, step.init(JOB.init, batch), batch)}
    if jax.process_index() == 0:
        mesh = ash.make_mesh({"one": 1}, jax.local_devices())
        alone = ash.parallelize(mesh, ash.Microbatch(MICROBATCHES), **donate)(JOB.step)
        timers["theirs"] = _timer(alone, alone.init(JOB.init, batch), batch)
    else:
        timers["theirs"] = _timer(lambda batch: None, (), batch)
    return interleaved(timers, 9)


def _work(name: str) -> None:
    if name == "stages":  # Before JAX starts its threads, which inherit the core.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[int(os.environ["AUTOSHARD_PROCESS_ID"])]})
    ash.initialize()
    times = {"fsdp": _fsdp_worker, "stages": _stages_worker}[name]()
    print("TIMES", json.dumps(times))


def _launch(name: str, devices: int) -> dict[str, float]:
    command = ["launch", "-n", "2", "--devices-per-process", str(devices)]
    command += ["-m", __spec__.name, "worker", name]
    ended = subprocess.run(
        [sys.executable, "-m", "autoshard", *command], capture_output=True, text=True
    )
    if ended.returncode:
        sys.exit(ended.stdout + ended.stderr)
    (line,) = (line for line in ended.stdout.splitlines() if line.startswith("[0] TIMES"))
    return {name: 1e3 * time for name, time in json.loads(line.split(maxsplit=2)[2]).items()}


def fsdp(board: Scoreboard) -> None:
    times = _launch("fsdp", devices=4)
    for title, name in (("fsdp8 on 2 x 4", "ours"), ("the same, weights kept", "kept")):
        board.compare(f"{title}: ms a step", times[name], "constrained", times["theirs"], 0.7)


def stages(board: Scoreboard) -> None:
    times = _launch("stages", devices=1)
    title = "2 pinned stages: ms a step"
    board.compare(title, times["ours"], "one process", times["theirs"], round(1 / 1.5, 4))


if __name__ == "__main__":
    if sys.argv[1:2] == ["worker"]:
        _work(sys.argv[2])
    else:
        run_sections({"fsdp": fsdp, "stages": stages})
