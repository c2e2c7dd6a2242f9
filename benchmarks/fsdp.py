"""FSDP on the "bench" Llama, against hand-sharded plain JAX.

Usage: python -m benchmarks.fsdp [steps] [init-memory]
"""

import functools
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import jax
from flax import nnx

import autoshard as ash
from benchmarks.layouts import tensor_parallel
from benchmarks.measure import Scoreboard, run_sections
from benchmarks.steps import compare_steps
from benchmarks.workloads import llama

LAYOUTS = {"fsdp8": {"dp": 8, "tp": 1}, "fsdp4xtp2": {"dp": 4, "tp": 2}}
BILLION = llama.Config(32_000, 2048, 5632, layers=22, heads=32, kv_heads=4, length=8)


def steps(board: Scoreboard) -> None:
    limits = {"MB sent": 1.05, "MB of memory": 1.05}
    for layout, shape in LAYOUTS.items():
        for frees, style, time_limit in ((True, "regather", 0.9), (False, "manual", 1.0)):
            strategies = ash.FSDP("dp", reshard_after_forward=frees), tensor_parallel("llama")
            step = ash.parallelize(ash.make_mesh(shape), *strategies, donate_argnums=(0, 1))(
                llama.step
            )
            title = layout if frees else f"{layout}, kept"
            job = llama.workload("bench")
            compare_steps(
                board,
                title,
                job,
                step,
                layout=layout,
                style=style,
                limits=limits,
                time_limit=time_limit,
            )


def _peak_and_state_bytes() -> tuple[int, int]:
    ash.simulate(8)
    step = ash.parallelize(ash.make_mesh({"dp": 8}), ash.FSDP("dp"))(llama.step)
    state = step.init(functools.partial(llama.init, BILLION), llama.make_batch(BILLION, 0))
    arrays = jax.block_until_ready(jax.tree.leaves(nnx.state(state)))
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, sum(
        array.nbytes for array in arrays
    )


def init_memory(board: Scoreboard) -> None:
    """The peak resident size of a fresh process that builds a 1B-parameter model and AdamW."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        peak, state = pool.submit(_peak_and_state_bytes).result()
    board.compare("step.init, 1B parameters: peak GB", peak / 1e9, "the state", state / 1e9, 1.3)


if __name__ == "__main__":
    run_sections({"steps": steps, "init-memory": init_memory})
