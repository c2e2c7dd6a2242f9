"""The workloads under unnamed tensor, sequence, expert and context parallelism."""

import jax
import numpy as np
import pytest

import autoshard as ash
from tests.support import DP, compiled_traffic
from tests.test_workloads import check_workload, workload

pytestmark = pytest.mark.slow

TP, SEQUENCE = ash.TensorParallel("tp"), ash.TensorParallel("tp", sequence=True)
EP, CP = ash.ExpertParallel("ep", "**.experts"), ash.ContextParallel("cp")
FSDP, PIPELINE = ash.FSDP("dp"), ash.Pipeline("pp", microbatches=2)


@pytest.mark.parametrize("name", ["llama", "gpt", "moe", "vlm", "resnet"])
def test_unnamed_tensor_parallel_splits_nearly_all_of_the_state(name):
    plan = check_workload(name, ash.make_mesh({"dp": 2, "tp": 4}), DP, TP)
    state = jax.tree.leaves(workload(name).init())
    shardings = jax.tree.leaves(plan.shardings[:-1])
    whole = sum(np.size(x) for x, s in zip(state, shardings, strict=True) if s.is_fully_replicated)
    assert whole < 0.04 * sum(np.size(x) for x in state)


def test_experts_travel_by_all_to_all_alone():
    traffic = compiled_traffic(check_workload("moe", ash.make_mesh({"ep": 8}), EP))
    assert set(traffic) == {"all-reduce", "all-to-all"}


@pytest.mark.parametrize(
    ("name", "mesh", "strategies", "lowering"),
    [
        ("llama", {"cp": 4, "dp": 2}, (CP, ash.FSDP(("dp", "cp"))), "shard_map"),
        ("llama", {"cp": 2, "tp": 2, "pp": 2}, (CP, SEQUENCE, PIPELINE), "shard_map"),
        ("llama", {"cp": 2, "tp": 2, "dp": 2}, (CP, SEQUENCE, FSDP), "jit"),
        ("gpt", {"cp": 4, "dp": 2}, (CP, FSDP, ash.Microbatch(2)), "shard_map"),
        ("gpt", {"dp": 2, "tp": 2, "pp": 2}, (SEQUENCE, FSDP, PIPELINE), "shard_map"),
        ("vlm", {"dp": 2, "tp": 4}, (SEQUENCE, FSDP), "shard_map"),
        ("vlm", {"cp": 3, "dp": 2}, (CP, DP), "shard_map"),
        ("resnet", {"dp": 2, "tp": 2, "cp": 2}, (SEQUENCE, FSDP, CP), "shard_map"),
        ("moe", {"dp": 2, "ep": 4}, (EP, ash.FSDP(("dp", "ep"))), "jit"),
        ("moe", {"cp": 2, "ep": 2, "tp": 2}, (EP, CP, SEQUENCE), "shard_map"),
        ("moe", {"dp": 2, "ep": 2, "pp": 2}, (EP, ash.FSDP(("dp", "ep")), PIPELINE), "shard_map"),
    ],
)
def test_combined(name, mesh, strategies, lowering):
    check_workload(name, ash.make_mesh(mesh), *strategies, lowering=lowering)
