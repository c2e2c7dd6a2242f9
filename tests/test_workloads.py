"""The five workloads against one device, and their plans against the compiled programs."""

import functools
import importlib

import numpy as np
import pytest

import autoshard as ash
from benchmarks.layouts import tensor_parallel
from benchmarks.workloads.workload import arrays, reference, train
from tests.support import DP, assert_plan_is_true, dp2_tp4, dp8

STEPS = 3


@functools.cache
def workload(name):
    return importlib.import_module(f"benchmarks.workloads.{name}").workload("tiny")


@functools.cache
def expected(name):
    state, losses = reference(workload(name), STEPS)
    return arrays(state), losses


def check_workload(name, mesh, *strategies, lowering="shard_map"):
    job = workload(name)
    state = job.init()
    options = {"lowering": lowering, "donate_argnums": range(len(state)), "strict": True}
    step = ash.parallelize(mesh, *strategies, **options)(job.step)
    plan = step.plan(*state, job.batch(0))
    state, losses = train(job, step, state, STEPS)
    wanted, wanted_losses = expected(name)
    np.testing.assert_allclose(losses, wanted_losses, rtol=1e-4, atol=1e-5)
    got = arrays(state)
    assert got.keys() == wanted.keys()
    for path in wanted:
        np.testing.assert_allclose(got[path], wanted[path], rtol=1e-4, atol=1e-5, err_msg=path)
    if lowering == "shard_map":
        assert_plan_is_true(plan)
    return plan


def gathers(plan):
    return [collective for collective in plan.collectives if collective.kind == "all-gather"]


@pytest.mark.parametrize("lowering", ["shard_map", "jit"])
@pytest.mark.parametrize("name", ["llama", "gpt", "moe", "vlm", "resnet"])
def test_data_parallel(name, lowering):
    plan = check_workload(name, dp8(), DP, lowering=lowering)
    assert {collective.kind for collective in plan.collectives} == {"all-reduce"}


@pytest.mark.parametrize("lowering", ["shard_map", "jit"])
@pytest.mark.parametrize("name", ["llama", "gpt", "moe", "vlm"])
def test_tensor_parallel(name, lowering):
    plan = check_workload(name, dp2_tp4(), DP, tensor_parallel(name), lowering=lowering)
    causes = {"gpt": "works across dimension 2", "vlm": "2 groups, which tp does not divide"}
    assert bool(gathers(plan)) == (name in causes)
    assert all(causes[name] in gather.reason for gather in gathers(plan))


def check_fsdp(name, layout):
    if layout == "hybrid":
        mesh, strategies = ash.make_mesh({"fsdp": 4, "dp": 2}), (DP, ash.FSDP("fsdp", fuse=True))
    elif layout in ("tensor", "jit"):
        mesh, strategies = ash.make_mesh({"tp": 2, "dp": 4}), [ash.FSDP("dp")]
        strategies += [tensor_parallel(name)] if name != "resnet" else []
    else:
        mesh, strategies = dp8(), [ash.FSDP("dp", stage=layout)]
    plan = check_workload(
        name, mesh, *strategies, lowering="jit" if layout == "jit" else "shard_map"
    )
    assert {"reduce-scatter", "all-gather"} <= {collective.kind for collective in plan.collectives}


# Each workload and each layout comes up in the quick tests, and every pair in the slow ones.
QUICK = {"llama": (2, "tensor"), "gpt": (3, "jit"), "moe": ("hybrid",), "vlm": (3,), "resnet": (1,)}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(name, layout, marks=() if layout in quick else pytest.mark.slow)
        for name, quick in QUICK.items()
        for layout in (1, 2, 3, "hybrid", "tensor", "jit")
    ],
)
def test_fsdp(name, layout):
    check_fsdp(name, layout)
