import random

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import autoshard as ash
from tests.support import assert_plan_is_true, check, largest_buffer, normal


def random_spec(rng):
    dims = [[], [], []]
    for axis in rng.sample("abc", rng.randint(0, 3)):
        rng.choice(dims).append(axis)
    return P(*map(tuple, dims))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "key"])
def test_a_chain_of_random_placements(dtype):
    rng = random.Random(dtype)
    specs = [random_spec(rng) for _ in range(25)]

    def tour(x):
        for spec in specs:
            x = ash.reshard(x, spec)[::-1] if spec == P((), (), ()) else ash.reshard(x, spec)
            x = jax.lax.optimization_barrier(x)
        return x

    x = jnp.asarray(normal(8, 8, 8))
    x = (
        jax.random.split(jax.random.key(0), x.shape)
        if dtype == "key"
        else jnp.maximum(x, 0).astype(dtype)
    )
    assert_plan_is_true(check(tour, x, mesh=ash.make_mesh(dict.fromkeys("abc", 2)), strategies=()))


def test_two_axes_swap_dimensions_without_a_whole_buffer():
    plan = check(
        lambda x: ash.reshard(x, P("b", "a")),
        normal(64, 64),
        mesh=ash.make_mesh({"a": 4, "b": 2}),
        strategies=[ash.Place({"x": P("a", "b")})],
    )
    assert largest_buffer(plan.compile()[0]) <= 64 * 64 // 4
    assert_plan_is_true(plan)
