import jax
import optax
import pytest

import autoshard as ash
from tests.libraries.training import check_training, each_layout
from tests.support import integers, plan_on

hk = pytest.importorskip("haiku")
pytestmark = pytest.mark.slow

TOKENS = integers(32, 8, 6)


class Block(hk.Module):
    def __call__(self, x):
        attention = hk.MultiHeadAttention(4, 8, w_init=hk.initializers.VarianceScaling())
        x = hk.LayerNorm(-1, True, True)(x + attention(x, x, x))
        return x + hk.dropout(hk.next_rng_key(), 0.1, hk.nets.MLP([64, 32])(x))


@hk.transform
def loss(tokens):
    x = hk.Embed(32, 32)(tokens)
    for _ in range(4):
        x = Block()(x)
    return optax.softmax_cross_entropy_with_integer_labels(hk.Linear(32)(x), tokens).mean()


def step(params, batch):
    value, grads = jax.value_and_grad(loss.apply)(params, jax.random.key(1), batch)
    return jax.tree.map(lambda p, g: p - 0.05 * g, params, grads), value


@each_layout
def test_a_transformer(layout):
    check_training(layout, step, loss.init(jax.random.key(0), TOKENS), TOKENS)


def test_its_modules_can_be_named():
    strategies = [
        ash.Pipeline("pp", split="block"),
        ash.TensorParallel("tp", column="*/mlp/~/linear_0", row="*/mlp/~/linear_1"),
    ]
    params = jax.eval_shape(loss.init, jax.random.key(0), TOKENS)
    plan = plan_on({"pp": 2, "tp": 2}, strategies, step, params, TOKENS)
    assert plan.placements["params.block_2/mlp/~/linear_0.w"].spec == jax.P(None, "tp")
    first = {name.partition("/")[0] for name in plan.pipeline.stages[0].parameters if "/" in name}
    assert first == {"params.block", "params.block_1"}
