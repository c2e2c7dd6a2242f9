"""`autoshard train [CONFIG]`."""

import argparse
import math
import time
from pathlib import Path
from typing import Any

from autoshard.cli.job import Job, prepare_job
from autoshard.cli.terminal import progress_bar, show
from autoshard.config import load_config
from autoshard.config.settings import TrainingSettings
from autoshard.errors import ShardingError
from autoshard.mesh import simulate

DEMO_CONFIG = Path(__file__).with_name("demo.yaml")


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


def run(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config)
    if config.simulate:
        simulate(config.simulate)
    job = prepare_job(config)
    show(job.summary)
    batch = job.batch(0)
    state = job.step.init(job.make_state, batch)
    show(f"\n{job.step.plan(*state, batch)}\n")
    _train(job, state, config.training)


def _train(job: Job, state: tuple[Any, ...], settings: TrainingSettings) -> None:
    steps = settings.steps
    losses: list[float] = []
    with progress_bar(steps) as update_bar:
        for done in range(1, steps + 1):
            loss = float(job.step(*state, job.batch(done - 1)))
            if not math.isfinite(loss):
                raise ShardingError(
                    f"The loss is {loss} at step {done}. Lower training.learning_rate, or check "
                    "the model's weights and outputs."
                )
            losses.append(loss)
            status = f"loss {loss:.4f}"
            if done == 1:
                compiled_at = time.perf_counter()  # The first step compiles, so it isn't timed.
            else:
                tokens = (done - 1) * settings.batch_size * settings.sequence_length
                status += f"  {tokens / (time.perf_counter() - compiled_at):,.0f} tokens/s"
            update_bar(done, status)
            if done in (1, steps) or done % settings.log_every == 0:
                show(f"step {done:>{len(str(steps))}}/{steps}  {status}")
    show(f"Done: the loss went from {losses[0]:.4f} to {losses[-1]:.4f}.")
