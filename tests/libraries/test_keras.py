import os

import jax
import pytest

from tests.libraries.training import check_training, each_layout
from tests.support import normal

os.environ["KERAS_BACKEND"] = "jax"
keras = pytest.importorskip("keras")
pytestmark = pytest.mark.slow


@each_layout
def test_the_stateless_interface(layout):
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((6, 32))
    for _ in range(4):
        x = keras.layers.LayerNormalization()(x + keras.layers.MultiHeadAttention(4, 8)(x, x))
        x = x + keras.layers.Dropout(0.1)(keras.layers.Dense(32, "gelu")(x))
    model, optimizer = keras.Model(inputs, x), keras.optimizers.SGD(0.05, momentum=0.9)
    optimizer.build(model.trainable_variables)

    def loss(trained, others, batch):
        y, others = model.stateless_call(trained, others, batch, training=True)
        return ((y - batch) ** 2).mean(), others

    def step(state, batch):
        (value, others), grads = jax.value_and_grad(loss, has_aux=True)(*state[:2], batch)
        trained, moments = optimizer.stateless_apply(state[2], grads, state[0])
        return (trained, others, moments), value

    variables = model.trainable_variables, model.non_trainable_variables, optimizer.variables
    state = tuple([variable.value for variable in group] for group in variables)
    plan = check_training(layout, step, state, normal(8, 6, 32))
    if layout == "fsdp":  # No unit is all of the model.
        largest = max(c.bytes for c in plan.collectives if c.kind == "all-gather")
        assert largest < sum(array.nbytes for array in state[0]) / 8
