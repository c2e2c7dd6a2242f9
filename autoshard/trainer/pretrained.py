"""Hugging Face Llama checkpoints as the reference Llama."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from autoshard.config.convert import field_names
from autoshard.config.settings import LlamaSettings, RopeScaling
from autoshard.errors import ShardingError
from autoshard.trainer.llama import STACKED, Llama
from autoshard.trainer.tensor_files import INDEX_FILE, map_tensors, read_json

FILE_PATTERNS = ["config.json", "model*.safetensors", INDEX_FILE]

# Other values of these keys of config.json would need another model. They may be absent.
SUPPORTED_VALUES = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0.0,
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "quantization_config": None,
}

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
TOP_TENSORS = {"embed": EMBEDDING, "norm": "model.norm.weight", "head": HEAD}
BLOCK_MODULES = {
    "attn_norm": "input_layernorm",
    "attn.q": "self_attn.q_proj",
    "attn.k": "self_attn.k_proj",
    "attn.v": "self_attn.v_proj",
    "attn.out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
}


def pretrained_llama(folder: Path, **options: Any) -> Callable[[], Llama]:
    """Checks the checkpoint, and returns a function for `step.init` to trace.

    That function closes over memory-mapped weights and casts them with jnp, so each device
    receives only its own part, in the file's dtype. `options` are those of `Llama`.
    """
    settings = read_settings(folder / "config.json")
    graphdef, abstract = nnx.split(
        nnx.eval_shape(lambda: Llama(settings, rngs=nnx.Rngs(0), **options))
    )
    shapes = {
        part: variable.shape[1:] if STACKED in path else variable.shape
        for path, variable in nnx.to_flat_state(abstract)
        for part in _unstacked(path, settings.layers)
    }
    weights = _match_tensors(map_tensors(folder), shapes, settings.tie_embeddings, folder)

    def load(path: tuple[Any, ...], variable: nnx.Variable) -> nnx.Variable:
        parts = [jnp.asarray(weights[part]) for part in _unstacked(path, settings.layers)]
        weight: jax.Array = (jnp.stack(parts) if STACKED in path else parts[0]).astype(jnp.float32)
        return variable.replace(weight.mT if _is_transposed(path) else weight)

    return lambda: nnx.merge(graphdef, nnx.map_state(load, abstract))


def read_settings(file: Path) -> LlamaSettings:
    given = {key: value for key, value in read_json(file).items() if value is not None}
    # transformers 5 moved rope_theta and rope_scaling into rope_parameters.
    rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
    try:
        given |= rope
        for key, supported in SUPPORTED_VALUES.items():
            if given.get(key, supported) != supported:
                raise ShardingError(f"{key} is {given[key]!r}, but must be {supported!r}.")
        return LlamaSettings(
            layers=int(given["num_hidden_layers"]),
            dim=int(given["hidden_size"]),
            mlp_dim=int(given["intermediate_size"]),
            heads=int(given["num_attention_heads"]),
            kv_heads=int(given.get("num_key_value_heads", 0)) or None,
            head_dim=int(given.get("head_dim", 0)) or None,
            vocab_size=int(given["vocab_size"]),
            tie_embeddings=bool(given.get("tie_word_embeddings", False)),
            norm_eps=float(given.get("rms_norm_eps", 1e-6)),
            rope_theta=float(given.get("rope_theta", 10_000)),
            rope_scaling=_rope_scaling(rope),
        )
    except KeyError as error:
        raise ShardingError(f"{file} lacks the key {error}. Name a Llama checkpoint.") from error
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise ShardingError(
            f"{file} describes a model that the reference Llama cannot run: {error} "
            "For another architecture, name your own model with model.factory."
        ) from error


def _rope_scaling(rope: Mapping[str, Any]) -> RopeScaling | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    if kind != "llama3":
        raise ShardingError(f"rope_scaling is of type {kind!r}, but must be 'llama3' or absent.")
    return RopeScaling(**{name: rope[name] for name in field_names(RopeScaling)})


def _unstacked(path: tuple[Any, ...], layers: int) -> list[tuple[Any, ...]]:
    """The paths that a parameter's parts have when the layers aren't scanned."""
    if STACKED not in path:
        return [path]
    return [(path[0], layer, *path[2:]) for layer in range(layers)]


def _is_transposed(path: tuple[Any, ...]) -> bool:
    """PyTorch stores a linear layer's weight as (out, in), and Flax as (in, out)."""
    return path[-1] == "kernel"


def _tensor_name(path: tuple[Any, ...]) -> str:
    if path[0] == "blocks":
        return f"model.layers.{path[1]}.{BLOCK_MODULES['.'.join(path[2:-1])]}.weight"
    return TOP_TENSORS[path[0]]


def _match_tensors(
    tensors: dict[str, np.ndarray],
    shapes: Mapping[tuple[Any, ...], tuple[int, ...]],
    tied: bool,
    folder: Path,
) -> dict[tuple[Any, ...], np.ndarray]:
    """The tensor for each parameter. None may be missing, misshapen or left over."""
    if tied and HEAD in tensors:  # A tied table may be saved under either name, or both.
        tensors.setdefault(EMBEDDING, tensors.pop(HEAD))
    remedy = "Check that config.json and the weights come from the same Llama."
    weights = {}
    for path, shape in shapes.items():
        name = _tensor_name(path)
        if name not in tensors:
            raise ShardingError(f"The weights in {folder} lack {name}. {remedy}")
        weights[path] = tensors.pop(name)
        expected = shape[::-1] if _is_transposed(path) else shape
        if weights[path].shape != expected:
            raise ShardingError(
                f"{name} in {folder} has shape {weights[path].shape}, but config.json implies "
                f"{expected}. {remedy}"
            )
    # Old checkpoints store the rotary frequencies, which follow from config.json.
    if unused := sorted(name for name in tensors if not name.endswith("rotary_emb.inv_freq")):
        raise ShardingError(
            f"{folder} has {len(unused)} tensor(s) that the reference Llama has no place for, "
            f"such as {unused[0]}. {remedy}"
        )
    return weights
