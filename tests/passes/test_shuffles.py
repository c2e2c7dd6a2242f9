"""Steps that rearrange the rows of their batch before the model runs."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import autoshard as ash
from tests.support import DP, check, largest_buffer, normal

ROWS, HIDDEN = 16, 256
WEIGHTS = {"up": normal(6, HIDDEN) / 2, "down": normal(HIDDEN, 6) / 16}
BATCH = {"x": normal(ROWS, 20, 6), "y": normal(ROWS, seed=1)}


def order():
    return jax.random.permutation(jax.random.key(0), ROWS)


SHUFFLES = {
    "indexed": lambda x: x[order()],
    "taken": lambda x: jnp.take(x, order(), axis=0),
    "rolled": lambda x: jnp.roll(x, 1, 0),
    "rolled by an array": lambda x: jnp.roll(x, order()[0], 0),
    "shifted": lambda x: lax.pad(x[1:], 0.0, [(0, 1, 0), *[(0, 0, 0)] * (x.ndim - 1)]),
}
LAYOUTS = {
    "data parallel": ({"dp": 4}, [DP]),
    "micro-batches": ({"dp": 2}, [DP, ash.Microbatch(2)]),
    "pipeline": ({"pp": 2, "dp": 2}, [DP, ash.Pipeline("pp", microbatches=2)]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_the_model_runs_on_a_part_of_the_shuffled_rows(shuffle, layout):
    def loss(weights, batch):
        batch = jax.tree.map(SHUFFLES[shuffle], batch)
        guess = jnp.tanh(batch["x"] @ weights["up"]) @ weights["down"]
        return ((guess.mean((1, 2)) - batch["y"]) ** 2).mean()

    shape, strategies = LAYOUTS[layout]
    step = jax.value_and_grad(loss)
    plan = check(step, WEIGHTS, BATCH, mesh=ash.make_mesh(shape), strategies=strategies)
    assert max(map(largest_buffer, plan.compile())) == ROWS // 4 * 20 * HIDDEN
