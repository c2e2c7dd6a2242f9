"""Every rule, on dimensions that their axis doesn't divide, against one device.

The tests verify programs, and all padding then holds NaN.
"""

import random

import jax
import numpy as np
import pytest

import autoshard as ash
from tests.rules.cases import CASES
from tests.support import assert_same

ROLES = ("rows", "tokens", "features")


def check_uneven_split(name, seed):
    function, *args = CASES[name]
    rng, role = random.Random(f"{name} {seed}"), ROLES[seed % len(ROLES)]
    dims = [(i, d) for i, x in enumerate(args) for d, n in enumerate(np.shape(x)) if n > 2]
    if not dims:
        return
    index, dim = rng.choice(dims)

    def step(others, batch):
        if role == "rows":
            batch = batch.swapaxes(0, dim)
        elif role == "tokens":
            batch = batch[0].swapaxes(0, dim)
        else:
            batch = ash.reshard(batch, {"a": ash.Shard(dim)})
        return function(*others[:index], batch, *others[index:])

    others, batch = [*args[:index], *args[index + 1 :]], args[index]
    strategies = {"rows": [ash.DataParallel("a")], "tokens": [ash.ContextParallel("a")]}
    if role != "features":
        batch = batch.swapaxes(0, dim)[None] if role == "tokens" else batch.swapaxes(0, dim)
    mesh = ash.make_mesh({"a": rng.choice([3, 5, 5, 7, 8])})
    # XLA's own all-reduce of a maximum can lose a NaN.
    lowering = rng.choice(["shard_map", "shard_map", "shard_map" if "NaN" in name else "jit"])
    parallel = ash.parallelize(mesh, *strategies.get(role, ()), lowering=lowering)(step)
    assert_same(parallel(others, batch), jax.jit(function)(*args))


@pytest.mark.parametrize(("seed", "name"), list(enumerate(CASES))[::5])
def test_a_padded_rule_equals_one_device(name, seed):
    check_uneven_split(name, seed)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_padded_rule_equals_one_device_under_many_splits(name):
    for seed in range(100, 106):
        check_uneven_split(name, seed)
