import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from autoshard.config import load_config

WORDS = ["the", "cat", "sat", "on", "a", "mat", "[UNK]"]
HF_CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 16,
    "rms_norm_eps": 1e-3,
    "rope_theta": 100.0,
    "rope_scaling": None,
    "tie_word_embeddings": False,
}


def random_tensors(config, dtype):
    dim, hidden, vocab = (config[k] for k in ("hidden_size", "intermediate_size", "vocab_size"))
    head_dim = config.get("head_dim", dim // config["num_attention_heads"])
    queries = head_dim * config["num_attention_heads"]
    keys = head_dim * config["num_key_value_heads"]
    shapes = {"model.embed_tokens": (vocab, dim), "model.norm": (dim,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (vocab, dim)
    for layer in range(config["num_hidden_layers"]):
        for name, shape in {
            "input_layernorm": (dim,),
            "self_attn.q_proj": (queries, dim),
            "self_attn.k_proj": (keys, dim),
            "self_attn.v_proj": (keys, dim),
            "self_attn.o_proj": (dim, queries),
            "post_attention_layernorm": (dim,),
            "mlp.gate_proj": (hidden, dim),
            "mlp.up_proj": (hidden, dim),
            "mlp.down_proj": (dim, hidden),
        }.items():
            shapes[f"model.layers.{layer}.{name}"] = shape
    rng = np.random.default_rng(0)
    return {
        f"{name}.weight": rng.normal(len(shape) == 1, 0.2, shape).astype(dtype)
        for name, shape in shapes.items()
    }


@pytest.fixture
def write_checkpoint(tmp_path):
    """Writes a tiny Llama in Hugging Face's layout to `tiny/`; returns its config and tensors."""

    def write(dtype=jnp.bfloat16, files=1, edit_tensors=None, **changes):
        folder = tmp_path / "tiny"
        folder.mkdir()
        config = HF_CONFIG | changes
        (folder / "config.json").write_text(json.dumps(config))
        tensors = random_tensors(config, dtype)
        if edit_tensors:
            edit_tensors(tensors)
        if files == 1:
            save_file(tensors, folder / "model.safetensors")
        else:
            homes = {name: f"model-{i % files}.safetensors" for i, name in enumerate(tensors)}
            for file in set(homes.values()):
                save_file({k: v for k, v in tensors.items() if homes[k] == file}, folder / file)
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
        vocabulary = {word: index for index, word in enumerate(WORDS)}
        tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.save(str(folder / "tokenizer.json"))
        return config, tensors

    return write


@pytest.fixture
def write_config(tmp_path):
    """Writes `job.yaml` for a short run on `text.txt`. Keywords replace its sections."""
    (tmp_path / "text.txt").write_text("the cat sat on a mat\n" * 20)

    def write(**sections):
        defaults = {
            "mesh": {"dp": 2},
            "strategies": [{"DataParallel": "dp"}],
            "model": {"llama": {"layers": 1, "dim": 16, "mlp_dim": 32, "heads": 2}},
            "data": {"text": "text.txt"},
            "training": {"steps": 12, "batch_size": 4, "sequence_length": 8, "learning_rate": 0.02},
        }
        file = tmp_path / "job.yaml"
        file.write_text(json.dumps(defaults | sections))
        return file

    return write


@pytest.fixture
def make_config(write_config):
    return lambda **sections: load_config(write_config(**sections))
