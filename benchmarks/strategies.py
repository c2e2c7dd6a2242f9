"""Unnamed tensor, expert and context parallelism, against hand-sharded JAX and one device.

Usage: python -m benchmarks.strategies [tensor] [experts] [context] [times]
"""

import dataclasses
import functools
import random
import string

import jax
from flax import nnx

import autoshard as ash
from benchmarks.measure import Scoreboard, compiled_costs, run_sections
from benchmarks.steps import compare_steps
from benchmarks.workloads import costs, llama, moe
from benchmarks.workloads.baselines import baseline
from benchmarks.workloads.workload import Workload


def with_random_names(job: Workload) -> Workload:
    """The same model, with a random name for each module, and none shared between layers."""

    def init() -> tuple[nnx.Module, nnx.Optimizer]:
        model, rng = job.init()[0], random.Random(0)
        for _, module in list(nnx.iter_modules(model)):
            if isinstance(module, nnx.List):
                continue
            children = {k: v for k, v in vars(module).items() if isinstance(v, nnx.Module)}
            aliases = {}
            for name, child in children.items():
                alias = "".join(rng.choices(string.ascii_lowercase, k=8))
                delattr(module, name)
                setattr(module, alias, child)
                aliases[name] = property(lambda self, alias=alias: getattr(self, alias))
            if aliases:
                object.__setattr__(module, "__class__", type("Module", (type(module),), aliases))
        return model, nnx.Optimizer(model, llama.optimizer_chain(), wrt=nnx.Param)

    return dataclasses.replace(job, init=init)


def tensor_step() -> ash.ParallelStep:
    mesh, strategies = (
        ash.make_mesh({"dp": 2, "tp": 4}),
        (ash.DataParallel("dp"), ash.TensorParallel("tp")),
    )
    return ash.parallelize(mesh, *strategies, donate_argnums=(0, 1))(llama.step)


def expert_step() -> ash.ParallelStep:
    strategy = ash.ExpertParallel("ep", "blocks.*.moe.experts")
    return ash.parallelize(ash.make_mesh({"ep": 8}), strategy, donate_argnums=(0, 1))(moe.step)


def planned_costs(step: ash.ParallelStep, job: Workload) -> dict[str, float]:
    return compiled_costs(step.plan(*nnx.eval_shape(job.init), job.batch(0)).compile()[0])


def manual_costs(job: Workload, layout: str) -> dict[str, float]:
    state, step = baseline(job, layout, "manual")
    return compiled_costs(step.compile(state, job.batch(0)))


def tensor(board: Scoreboard) -> None:
    job = llama.workload("bench")
    theirs = manual_costs(job, "dp2xtp4")
    for title, variant in (("unnamed dp2xtp4", job), ("renamed dp2xtp4", with_random_names(job))):
        ours = planned_costs(tensor_step(), variant)
        for measure, limit in (("MB sent", 1.02), ("MB of memory", 1.05)):
            board.compare(f"{title}: {measure}", ours[measure], "manual", theirs[measure], limit)


def experts(board: Scoreboard) -> None:
    job = moe.workload("bench")
    ours, theirs = planned_costs(expert_step(), job), manual_costs(job, "ep8")
    for measure in ("MB sent", "MB of memory"):
        board.compare(f"ep8: {measure}", ours[measure], "manual", theirs[measure], 1.05)


def context(board: Scoreboard) -> None:
    """Four key-value heads are exchanged for the sequence, and one is gathered."""
    for kv_heads in (4, 1):
        config = dataclasses.replace(
            llama.CONFIGS["bench"], layers=2, kv_heads=kv_heads, length=4096
        )
        state = nnx.eval_shape(functools.partial(llama.init, config))
        batch = {
            name: jax.ShapeDtypeStruct((1, config.length), leaf.dtype)
            for name, leaf in llama.batch_shapes("bench").items()
        }
        mesh, strategy = ash.make_mesh({"cp": 4}), ash.ContextParallel("cp")
        step = ash.parallelize(mesh, strategy, donate_argnums=(0, 1))(llama.step)
        programs = (
            step.plan(*state, batch).compile()[0],
            nnx.jit(llama.step, donate_argnums=(0, 1)).lower(*state, batch).compile(),
        )
        ours, theirs = (costs.memory(program)["temp"] / 1e6 for program in programs)
        board.compare(
            f"cp4, {kv_heads} kv heads: MB of activations", ours, "one device", theirs, 0.35
        )


def times(board: Scoreboard) -> None:
    for title, job, step, layout in (
        ("unnamed dp2xtp4", llama.workload("bench"), tensor_step(), "dp2xtp4"),
        ("ep8", moe.workload("bench"), expert_step(), "ep8"),
    ):
        compare_steps(
            board, title, job, step, layout=layout, style="manual", limits={}, time_limit=1.0
        )


if __name__ == "__main__":
    run_sections({"tensor": tensor, "experts": experts, "context": context, "times": times})
