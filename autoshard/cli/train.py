"""`autoshard train [CONFIG]`."""

import argparse
import contextlib
import math
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental import multihost_utils

from autoshard.cli.checkpoints import Checkpoints, State, outline
from autoshard.cli.job import Job, prepare_job
from autoshard.cli.terminal import announce, progress_bar
from autoshard.config import load_config
from autoshard.config.settings import TrainingSettings
from autoshard.errors import ShardingError
from autoshard.mesh import simulate
from autoshard.runtime.cluster import initialize, launched_process_count

DEMO_CONFIG = Path(__file__).with_name("demo.yaml")

# What shells report for a process that SIGTERM ended, so that schedulers see the run as unfinished.
TERMINATED = 143


def add_parser(subcommands: Any) -> None:
    parser = subcommands.add_parser(
        "train",
        help="train a language model on a mesh",
        description="Shows the plan for a config's training step, then runs it.",
    )
    parser.add_argument(
        "config",
        metavar="CONFIG",
        nargs="?",
        default=DEMO_CONFIG,
        help="a YAML file; without one, a small Llama trains on 8 simulated devices",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.config)
    initialize()
    if config.simulate:
        _simulate_share(config.simulate)
    job, steps = prepare_job(config), config.training.steps
    announce(job.summary)
    checkpoints = Checkpoints(config.checkpoint) if config.checkpoint else None
    batch = job.batch(0)
    state = job.step.init(job.make_state, batch)
    announce(f"\n{job.step.plan(*state, batch)}\n")
    start = 0
    if checkpoints and checkpoints.latest:
        like, path = outline(state), checkpoints.path(checkpoints.latest)
        del state
        state, start = checkpoints.resume(like), checkpoints.latest
        announce(f"Resumed from {path}")
    if start >= steps:
        announce(f"Nothing to do: {start} steps are done. Raise training.steps to go on.")
        return 0
    return _train(job, state, start, config.training, checkpoints)


def _simulate_share(devices: int) -> None:
    processes = launched_process_count()
    if devices % processes:
        raise ShardingError(
            f"The config's {devices} simulated devices do not divide among {processes} processes. "
            "Change `simulate` or -n."
        )
    simulate(devices // processes)


@contextlib.contextmanager
def _watching_for_sigterm() -> Iterator[Callable[[int], bool]]:
    """Yields whether to stop after a step. All processes stop together, whichever was signalled."""
    if jax.distributed.is_initialized():
        yield multihost_utils.reached_preemption_sync_point
        return
    received = []
    previous = signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    try:
        yield lambda step: bool(received)
    finally:
        signal.signal(signal.SIGTERM, previous)


def _train(
    job: Job, state: State, start: int, settings: TrainingSettings, checkpoints: Checkpoints | None
) -> int:
    steps = settings.steps
    with progress_bar(steps) as update_bar, _watching_for_sigterm() as must_stop:
        for done in range(start + 1, steps + 1):
            loss = float(job.step(*state, job.batch(done - 1)))
            if not math.isfinite(loss):
                raise ShardingError(
                    f"The loss is {loss} at step {done}. Lower training.learning_rate, or check "
                    "the model's weights and outputs."
                )
            status = f"loss {loss:.4f}"
            if done == start + 1:
                first_loss = loss
                compiled_at = time.perf_counter()  # The first step compiles, so it isn't timed.
            else:
                tokens = (done - start - 1) * settings.batch_size * settings.sequence_length
                status += f"  {tokens / (time.perf_counter() - compiled_at):,.0f} tokens/s"
            update_bar(done, status)
            is_last = done == steps or must_stop(done)
            if is_last or done == start + 1 or done % settings.log_every == 0:
                announce(f"step {done:>{len(str(steps))}}/{steps}  {status}")
            if checkpoints:
                checkpoints.after_step(done, state, is_last)
            if is_last:
                break
    if done < steps:
        remedy = "Run it again to resume." if checkpoints else "The config has no `checkpoint`."
        announce(f"Stopped by SIGTERM after step {done}. {remedy}")
        return TERMINATED
    announce(f"Done: the loss went from {first_loss:.4f} to {loss:.4f}.")
    return 0
