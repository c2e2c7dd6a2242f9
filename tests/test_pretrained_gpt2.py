"""GPT-2 as it is published: 50,257 rows, fused qkv and a tied head. The batch has 13 rows."""

import dataclasses
import functools
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import autoshard as ash
from autoshard.trainer.data import _encode
from benchmarks.workloads import decoder

MODEL, ROWS, LENGTH = "openai-community/gpt2", 13, 64
CONFIG = dataclasses.replace(decoder.GPT2, shifts_logits=True, dtype=jnp.float32)


def pretrained_weights():
    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))
    return jax.tree.map_with_path(
        lambda path, _: tensors[jax.tree_util.keystr(path, simple=True, separator=".")],
        decoder.weight_shapes(CONFIG),
    )


@pytest.mark.slow
def test_a_training_step_equals_one_device():
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokens = _encode(tokenizer, " ".join(topics["execmodel"].split()))[0][: ROWS * LENGTH]
    batch = {"tokens": np.reshape(tokens, (ROWS, LENGTH)).astype(np.int32)}
    # After one step the momentum is the gradient, which is then compared too.
    weights, optimizer = pretrained_weights(), optax.sgd(1e-3, momentum=0.9)
    step, mesh = decoder.make_step(CONFIG, optimizer), ash.make_mesh({"fsdp": 2, "tp": 4})
    parallel = ash.parallelize(mesh, ash.FSDP("fsdp"), ash.TensorParallel("tp"))(step)
    args = weights, optimizer.init(weights), batch

    found, expected = jax.device_get(parallel(*args)), jax.device_get(jax.jit(step)(*args))

    errors = jax.tree.map(lambda a, b: np.abs(a - b).max() / np.abs(b).max(), found, expected)
    print(f"loss {found[2]:.6f}, {expected[2]:.6f}; error {max(jax.tree.leaves(errors)):.1e}")
    assert max(jax.tree.leaves(errors)) < 2e-4
    assert expected[2] < 4.5 < np.log(CONFIG.vocabulary)  # It has read English before.
    assert jax.jit(functools.partial(decoder.loss, CONFIG))(found[0], batch) < expected[2]
    plan = parallel.plan(*args)
    assert plan.placements["weights.wte.weight"].shard_shape((50_257, 768)) == (50_257, 96)
    assert any("from 50257 to" in note for note in plan.notes)
    assert any("from 13 to 14" in note for note in plan.notes)
