"""The Flax models of transformers 4, at small sizes and with random weights."""

import jax
import numpy as np
import optax
import pytest

import autoshard as ash
from tests.libraries.training import check_training, each_layout
from tests.support import compiled_bytes, integers

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

TOKENS = integers(32, 8, 6, low=1)
SIZES = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 32}
BART_SIDE = {"layers": 2, "attention_heads": 4, "ffn_dim": 64}
MODELS = {
    "gpt2": ("FlaxGPT2LMHeadModel", {**SIZES, "n_positions": 16}),
    "bert": (
        "FlaxBertForMaskedLM",
        {**SIZES, "intermediate_size": 64, "max_position_embeddings": 16},
    ),
    "llama": (
        "FlaxLlamaForCausalLM",
        {**SIZES, "intermediate_size": 64, "max_position_embeddings": 16},
    ),
    "bart": (
        "FlaxBartForConditionalGeneration",
        {"d_model": 32, "vocab_size": 32, "max_position_embeddings": 16}
        | {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in BART_SIDE.items()},
    ),
}


def build(name):
    class_name, sizes = MODELS[name]
    return getattr(transformers, class_name)(transformers.AutoConfig.for_model(name, **sizes))


@each_layout
@pytest.mark.parametrize("name", MODELS)
def test_training(name, layout):
    model = build(name)

    def loss(params, tokens):
        output = model(tokens, params=params, dropout_rng=jax.random.key(0), train=True)
        return optax.softmax_cross_entropy_with_integer_labels(output.logits, tokens).mean()

    def step(params, batch):
        value, grads = jax.value_and_grad(loss)(params, batch)
        return jax.tree.map(lambda p, g: p - 0.05 * g, params, grads), value

    check_training(layout, step, model.params, TOKENS)


def test_generation_gathers_the_weights_once():
    model = build("gpt2")

    def generate(params, batch):
        options = {"max_length": 12, "pad_token_id": 0, "eos_token_id": 0}
        return model.generate(batch, params=params, **options).sequences

    fsdp = ash.FSDP("dp", reshard_after_forward=False)
    step = ash.parallelize(ash.make_mesh({"dp": 4}), fsdp)(generate)
    np.testing.assert_array_equal(
        step(model.params, TOKENS), jax.jit(generate)(model.params, TOKENS)
    )
    plan, size = (
        step.plan(model.params, TOKENS),
        sum(x.nbytes for x in jax.tree.leaves(model.params)),
    )
    assert compiled_bytes(plan, "all-gather") <= 3 / 4 * size
    assert not any("while loop" in c.reason for c in plan.collectives if c.kind == "all-gather")
