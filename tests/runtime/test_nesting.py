"""A parallel step under JAX's transformations."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec as P

import autoshard as ash
from tests.rules.cases import doubled_gradient
from tests.support import (
    DP,
    MEGATRON,
    assert_same,
    dp2_tp4,
    normal,
    regression_batch,
    state_maker,
    train_step,
)

W, XS = normal(8, 8) / 3, normal(3, 4, 8)
decorator = ash.parallelize(dp2_tp4(), DP, ash.Place({"w": P(None, "tp")}))


def loss(w, x):
    hidden = doubled_gradient(x @ w)
    return (hidden * lax.stop_gradient(hidden)).sum() + hidden.max()


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.jit(f)(W, XS[0]),
        lambda f: jax.jit(lambda: f(W, XS[0]))(),
        lambda f: jax.grad(f)(W, XS[0]),
        lambda f: jax.grad(jax.jit(f), argnums=1)(W, XS[0]),
        lambda f: jax.vmap(f, (None, 0))(W, XS),
        lambda f: lax.scan(lambda total, x: (total + f(W, x), None), jnp.zeros(()), XS)[0],
        lambda f: ash.parallelize(dp2_tp4(), DP)(lambda w, x: 2 * f(w, x))(W, XS[0]),
    ],
    ids=["jit", "constants", "grad", "grad of jit", "vmap", "scan", "parallelize"],
)
def test_it_inlines(transform):
    assert_same(transform(decorator(loss)), transform(loss))


def test_closed_over_tracers_are_differentiated():
    def outer(decorate, scale):
        return decorate(lambda w, x: loss(w * scale, x))(W, XS[0])

    assert_same(jax.grad(outer, 1)(decorator, 2.0), jax.grad(outer, 1)(lambda f: f, 2.0))


def test_nnx_state_is_updated_under_nnx_jit():
    step, batch = ash.parallelize(dp2_tp4(), DP, MEGATRON)(train_step), regression_batch()
    state, expected = state_maker()(), state_maker()()
    assert_same(nnx.jit(lambda *args: step(*args))(*state, batch), train_step(*expected, batch))
    assert_same(nnx.state(state), nnx.state(expected))


def test_inside_shard_map_it_is_refused():
    nested = jax.shard_map(decorator(loss), mesh=dp2_tp4(), in_specs=P(), out_specs=P())
    with pytest.raises(ash.ShardingError, match="inside shard_map"):
        nested(W, XS[0])


def test_many_calls_in_flight_finish():
    step, batch = (
        ash.parallelize(dp2_tp4(), DP, MEGATRON, donate_argnums=(0, 1))(train_step),
        regression_batch(),
    )
    state = step.init(state_maker(), batch)
    losses = [step(*state, batch) for _ in range(300)]
    assert losses[-1] < losses[0]


def test_a_stopped_input_that_is_returned_stays_stopped():
    stopped = decorator(lambda w, x: lax.stop_gradient(w))
    assert not jax.grad(lambda w: stopped(w, XS[0]).sum())(W).any()
