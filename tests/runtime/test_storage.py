"""State stays where it is, across steps and across signatures."""

import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec as P

import autoshard as ash
from tests.support import (
    DP,
    MEGATRON,
    assert_same,
    compiled_traffic,
    dp2_tp4,
    normal,
    regression_batch,
    squared_error,
    state_maker,
    train_step,
)


@pytest.mark.parametrize("evaluate_first", [False, True])
def test_like_shares_weights_without_moves(evaluate_first):
    train = ash.parallelize(dp2_tp4(), DP, MEGATRON)(train_step)
    evaluate = ash.parallelize(dp2_tp4(), DP, like=train)(
        lambda net, batch: squared_error(net, batch)
    )
    (model, optimizer), batch = state_maker()(), regression_batch()
    if evaluate_first:
        evaluate(model, batch)
        assert model.up.kernel[...].sharding.spec == P(None, "tp")
    train(model, optimizer, batch)
    kernel = model.up.kernel[...]
    assert_same(evaluate(model, batch), squared_error(model, batch))
    assert model.up.kernel[...] is kernel


class Decoder(nnx.Module):
    def __init__(self):
        self.value = nnx.Linear(8, 16, rngs=nnx.Rngs(0))
        self.out = nnx.Linear(16, 8, rngs=nnx.Rngs(1))
        self.cache = nnx.Cache(jnp.zeros((4, 12, 16)))
        self.length = nnx.Cache(jnp.zeros((), int))

    def __call__(self, x):
        self.cache[...] = lax.dynamic_update_slice(
            self.cache[...], self.value(x), (0, self.length[...], 0)
        )
        self.length[...] += x.shape[1]
        return self.out(jnp.tanh(self.cache[...]).sum(1))


def test_a_decode_step_moves_no_cache():
    step = ash.parallelize(dp2_tp4(), DP, ash.TensorParallel("tp", column="value"))(
        Decoder.__call__
    )
    model, twin = Decoder(), Decoder()
    for x in (normal(4, 5, 8), normal(4, 1, 8), normal(4, 1, 8, seed=1)):
        assert_same(step(model, x), twin(x))
        assert model.cache[...].sharding.spec == P("dp", None, "tp")
    assert set(compiled_traffic(step.plan(model, x))) == {"all-reduce"}
