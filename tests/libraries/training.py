"""Trains another library's model under several layouts, beside one device."""

import jax
import numpy as np
import pytest

import autoshard as ash
from tests.support import host_leaves

LAYOUTS = {
    "fsdp": ({"fsdp": 4}, [ash.FSDP("fsdp")]),
    "microbatches x tp": (
        {"fsdp": 2, "tp": 2},
        [ash.FSDP("fsdp"), ash.TensorParallel("tp"), ash.Microbatch(2)],
    ),
    "pipeline x fsdp": (
        {"pp": 2, "fsdp": 2},
        [ash.FSDP("fsdp"), ash.Pipeline("pp", microbatches=2)],
    ),
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def parallelize(layout):
    shape, strategies = LAYOUTS[layout]
    return ash.parallelize(ash.make_mesh(shape), *strategies, strict=True)


def assert_close(got, expected):
    """Each array to a ten-thousandth of its largest element."""
    for a, b in zip(host_leaves(got), host_leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-4 * np.abs(b).max(initial=1e-2))


def assert_is_split(plan):
    """No device holds more than 0.6 of the matrices."""
    held, total = {}, 0
    for name, leaf in plan.to_dict()["placements"].items():
        if len(shape := tuple(leaf["shape"])) > 1 and name not in plan.batch:
            total += np.prod(shape)
            for device in (sharding := plan.placements[name]).device_set:
                held[device] = held.get(device, 0) + np.prod(sharding.shard_shape(shape))
    assert max(held.values()) <= 0.6 * total


def check_training(layout, step, state, batch, jit=jax.jit, arrays=lambda state: state):
    """`step(state, batch)` returns the new state and the loss."""
    parallel, single, expected = parallelize(layout)(step), jit(step), state
    plan = parallel.plan(state, batch)
    for _ in range(2):
        (state, loss), (expected, expected_loss) = parallel(state, batch), single(expected, batch)
        assert_close((arrays(state), loss), (arrays(expected), expected_loss))
    assert_is_split(plan)
    return plan
