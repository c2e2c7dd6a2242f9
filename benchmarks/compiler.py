"""Data and tensor parallelism on the "bench" Llama, against plain JAX.

Usage: python -m benchmarks.compiler [steps] [host] [first-call] [planning]
"""

import dataclasses
import functools
import time

import jax
from flax import nnx

import autoshard as ash
from benchmarks.layouts import tensor_parallel
from benchmarks.measure import Scoreboard, interleaved, run_sections, seconds
from benchmarks.steps import compare_steps
from benchmarks.workloads import llama

LAYOUTS = {"dp8": {"dp": 8, "tp": 1}, "dp2xtp4": {"dp": 2, "tp": 4}}


def parallel_step(layout: str) -> ash.ParallelStep:
    strategies = ash.DataParallel("dp"), tensor_parallel("llama")
    return ash.parallelize(ash.make_mesh(LAYOUTS[layout]), *strategies, donate_argnums=(0, 1))(
        llama.step
    )


def steps(board: Scoreboard) -> None:
    limits = {"MB sent": 1.02, "MB of memory": 1.05, "GFLOP": 1.05}
    for layout in LAYOUTS:
        job, step = llama.workload("bench"), parallel_step(layout)
        compare_steps(
            board, layout, job, step, layout=layout, style="manual", limits=limits, time_limit=1.0
        )


def host(board: Scoreboard) -> None:
    """The calling thread's own time for a step on 873 leaves, placed alike for both."""
    config = llama.Config(32, 16, 16, layers=32, heads=4, kv_heads=4, length=4)
    batch = llama.make_batch(config, 0)

    def light_step(model: nnx.Module, optimizer: nnx.Optimizer, batch: dict) -> jax.Array:
        """Updates every leaf, but computes little: the devices are this machine's cores too."""
        state = nnx.state((model, optimizer))
        nnx.update((model, optimizer), jax.tree.map(lambda leaf: leaf + 1, state))
        return batch["tokens"].sum()

    ours = ash.parallelize(ash.make_mesh({"dp": 8}), ash.DataParallel("dp"), donate_argnums=(0, 1))(
        light_step
    )
    theirs = nnx.jit(light_step, donate_argnums=(0, 1))

    def timer(step):
        state = ours.init(functools.partial(llama.init, config), batch)

        def call() -> float:
            start = time.thread_time()
            result = step(*state, batch)
            elapsed = time.thread_time() - start
            result.block_until_ready()
            return elapsed

        call()
        return call

    times = interleaved({"ours": timer(ours), "theirs": timer(theirs)}, 41)
    board.compare(
        "host ms a call, 873 leaves", 1e3 * times["ours"], "nnx.jit", 1e3 * times["theirs"], 0.2
    )


def first_call(board: Scoreboard) -> None:
    job = llama.workload("bench")

    def timer(make_step):
        def call() -> float:
            state, step = job.init(), make_step()
            jax.clear_caches()
            return seconds(lambda: step(*state, job.batch(0)).block_until_ready())

        return call

    timers = {layout: timer(functools.partial(parallel_step, layout)) for layout in LAYOUTS}
    times = interleaved(
        timers | {"one": timer(lambda: nnx.jit(llama.step, donate_argnums=(0, 1)))}, 3
    )
    for layout in LAYOUTS:
        board.compare(f"{layout}: first call, s", times[layout], "nnx.jit", times["one"], 1.5)


def planning(board: Scoreboard) -> None:
    per_layer = {}
    for layers in (8, 80):
        config = dataclasses.replace(llama.CONFIGS["70b"], layers=layers)
        state = nnx.eval_shape(functools.partial(llama.init, config))
        graphdef, arrays = nnx.split(state)
        batch = llama.batch_shapes("70b")

        def trace(graphdef=graphdef, arrays=arrays, batch=batch) -> None:
            def pure(arrays, batch):
                objects = nnx.merge(graphdef, arrays)
                return llama.step(*objects, batch), nnx.state(objects)

            jax.make_jaxpr(pure)(arrays, batch)

        def plan(state=state, batch=batch) -> None:
            parallel_step("dp2xtp4").plan(*state, batch)

        times = interleaved({f.__name__: functools.partial(seconds, f) for f in (plan, trace)}, 3)
        board.compare(
            f"planning {layers} layers, s", times["plan"], "make_jaxpr", times["trace"], 4
        )
        per_layer[layers] = 1e3 * times["plan"] / layers
    board.compare("planning 80 layers, ms a layer", per_layer[80], "8 layers", per_layer[8], 1.25)


if __name__ == "__main__":
    run_sections({"steps": steps, "host": host, "first-call": first_call, "planning": planning})
