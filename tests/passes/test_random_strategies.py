"""Seeded random programs under the strategies that steer propagation."""

import random

import pytest

import autoshard as ash
from tests.support import DP, assert_plan_is_true, check, normal
from tests.test_random_programs import N, random_program


def random_case(seed):
    rng = random.Random(seed)
    data = rng.choice([DP, ash.FSDP("dp"), ash.FSDP(("cp", "dp")), ash.FSDP("cp", stage=1)])
    context = ash.ContextParallel("cp", dim=rng.choice([1, 1, 2]))
    tensor = ash.TensorParallel("tp", sequence=rng.random() < 0.5)
    params = {name: normal(N, N, seed=i) for i, name in enumerate("uvw")}
    return random_program(rng), (params, normal(N, N, N)), (data, context, tensor)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.slow if seed > 1 else ()) for seed in range(40)]
)
def test_random_program_equals_one_device(seed):
    program, args, strategies = random_case(seed)
    mesh = ash.make_mesh(dict.fromkeys(["dp", "tp", "cp"], 2))
    assert_plan_is_true(check(program, *args, mesh=mesh, strategies=strategies, strict=True))
