"""Tunix's NNX models keep a config, and name the axes fsdp and tp whatever the mesh."""

import flax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from tests.libraries.training import assert_close, assert_is_split, each_layout, parallelize
from tests.support import integers

qwen3 = pytest.importorskip("tunix.models.qwen3.model")
llama3 = pytest.importorskip("tunix.models.llama3.model")
pytestmark = pytest.mark.slow

TOKENS = integers(32, 8, 6)
SIZES = {
    "num_layers": 4,
    "vocab_size": 32,
    "embed_dim": 32,
    "hidden_dim": 64,
    "num_heads": 4,
    "head_dim": 8,
    "num_kv_heads": 4,
    "rope_theta": 10_000,
    "norm_eps": 1e-6,
}
MODELS = {
    "qwen3": lambda rngs: qwen3.Qwen3(qwen3.ModelConfig(**SIZES), rngs=rngs),
    "llama3": lambda rngs: llama3.Llama3(llama3.ModelConfig(**SIZES), rngs=rngs),
}


def step(model, optimizer, batch):
    def loss(model):
        positions = jnp.broadcast_to(jnp.arange(batch.shape[1]), batch.shape)
        logits, _ = model(batch, positions, None, positions[:, :, None] >= positions[:, None])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch).mean()

    value, grads = nnx.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    return value


@each_layout
@pytest.mark.parametrize("name", MODELS)
def test_training(name, layout):
    def make_state():
        model = MODELS[name](nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.sgd(0.01, 0.9), wrt=nnx.Param)

    parallel, single = parallelize(layout)(step), nnx.jit(step)
    with flax.config.temp_flip_flag("always_shard_variable", False):
        state, expected = parallel.init(make_state, TOKENS), make_state()
        for _ in range(2):
            assert_close(parallel(*state, TOKENS), single(*expected, TOKENS))
        assert_close(nnx.state(state), nnx.state(expected))
        assert_is_split(parallel.plan(*state, TOKENS))
