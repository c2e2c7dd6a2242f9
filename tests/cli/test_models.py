import sys

import pytest
from flax import nnx

from autoshard import ShardingError
from autoshard.trainer.data import load_corpus
from autoshard.trainer.models import choose_model

OWN_MODELS = """
from flax import nnx

def bigram(vocab_size=256, *, rngs):
    return nnx.Embed(vocab_size, vocab_size, rngs=rngs)

def not_a_module(rngs):
    return {}

def pooled(rngs):
    return nnx.Sequential(bigram(rngs=rngs), lambda logits: logits.mean(1))
"""


@pytest.fixture
def choose(make_config, tmp_path, monkeypatch):
    (tmp_path / "own_models.py").write_text(OWN_MODELS)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def recipe_for(**model):
        config = make_config(model=model)
        return choose_model(config, load_corpus(config))

    yield recipe_for
    sys.modules.pop("own_models", None)


def test_the_reference_llama_has_the_documented_paths(choose):
    recipe = choose(llama={"layers": 1, "dim": 16, "mlp_dim": 32, "heads": 4, "kv_heads": 2})
    state = nnx.to_flat_state(nnx.state(nnx.eval_shape(recipe.build)))
    assert {".".join(map(str, path[:-1])): leaf.shape for path, leaf in state} == {
        "embed": (256, 16),
        "blocks.0.attn_norm": (16,),
        "blocks.0.attn.q": (16, 16),
        "blocks.0.attn.k": (16, 8),
        "blocks.0.attn.v": (16, 8),
        "blocks.0.attn.out": (16, 16),
        "blocks.0.mlp_norm": (16,),
        "blocks.0.mlp.gate": (16, 32),
        "blocks.0.mlp.up": (16, 32),
        "blocks.0.mlp.down": (32, 16),
        "norm": (16,),
        "head": (16, 256),
    }


def test_a_factory_beside_the_config_gets_its_arguments(choose):
    recipe = choose(factory="own_models:bigram", arguments={"vocab_size": 128})
    assert recipe.parameter_count == 128 * 128


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"factory": "absent_module:Model"}, "No module named 'absent_module'"),
        ({"factory": "own_models:absent"}, "has no attribute 'absent'"),
        ({"factory": "folder/own_models.py"}, "Write it as module:name"),
        ({"factory": "own_models"}, "must be a class or function"),
        ({"factory": "own_models:bigram", "arguments": {"dim": 1}}, "unexpected keyword.*'dim'"),
        ({"factory": "own_models:not_a_module"}, "returned dict"),
        ({"factory": "own_models:pooled"}, r"shape \(4, 8\) to \(4, 256\)"),
        ({"llama": {"vocab_size": 116}}, "token 116, but Llama has a vocabulary of 116"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused(choose, model, message):
    with pytest.raises(ShardingError, match=message):
        choose(**model)


@pytest.mark.parametrize(
    ("hardware", "model", "kernel"),
    [
        ("h100", {}, "cudnn"),
        ("h100", {"attention": "xla"}, "xla"),
        ("h100", {"compute_dtype": "float32"}, "xla"),
        ("a100", {"llama": {"layers": 1, "head_dim": 256}}, "xla"),
        ("tpu-v5e", {}, "xla"),
    ],
)
def test_cudnn_is_used_wherever_it_can_be(make_config, hardware, model, kernel):
    model = {"llama": {"layers": 1}, "compute_dtype": "bfloat16"} | model
    recipe = choose_model(make_config(mesh={"dp": 4}, hardware=hardware, model=model))
    assert nnx.eval_shape(recipe.build).blocks[0].attn.implementation == kernel


def test_asking_for_cudnn_without_a_gpu_is_refused(choose):
    with pytest.raises(ShardingError, match="A100 or newer, but the mesh's devices are cpu"):
        choose(attention="cudnn", compute_dtype="bfloat16")
