"""One transformed function that is given each layer in turn, whose trace JAX would reuse."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import autoshard as ash
from tests.support import DP, Stack, check_training, dp8, regression_batch, state_maker, train_step


def call(block, x):
    return block(x)


@pytest.mark.parametrize("transform", [nnx.remat, nnx.jit, jax.checkpoint])
def test_each_layer_keeps_its_own_path(transform):
    run = transform(call)

    class Model(Stack):
        def __call__(self, x):
            for block in self.blocks:
                x = run(block, x)
            return x

    step = ash.parallelize(ash.make_mesh({"pp": 2}), ash.Pipeline("pp", split="blocks"))(train_step)
    plan = step.plan(*nnx.eval_shape(state_maker(Model, layers=4)), regression_batch())
    assert [len(stage.parameters) for stage in plan.pipeline.stages] == [8, 8]


def test_layers_can_still_be_stacked_inside_the_step():
    class Model(Stack):
        def __call__(self, x):
            stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *self.blocks)
            return jax.lax.scan(lambda x, block: (block(x), None), x, stacked)[0]

    check_training(ash.parallelize(dp8(), DP), state_maker(Model), steps=1)
