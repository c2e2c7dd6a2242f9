"""The training loop, with its log and its stop on SIGTERM."""

import contextlib
import math
import signal
import time
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils

from autoshard.config.settings import TrainingSettings
from autoshard.errors import ShardingError
from autoshard.report.console import announce, progress_bar
from autoshard.trainer.checkpoints import Checkpoints, State
from autoshard.trainer.job import Job

# What shells report for a process that SIGTERM ended, so that schedulers see the run as unfinished.
TERMINATED = 143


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


def train(
    job: Job, state: State, start: int, settings: TrainingSettings, checkpoints: Checkpoints | None
) -> int:
    """Runs the steps after `start`, and returns the exit status."""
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
