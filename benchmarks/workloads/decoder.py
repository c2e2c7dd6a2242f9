"""A decoder in plain JAX that can be spelled as GPT-2, Qwen or Llama are, or as an expert would.

Its weights have the names and shapes of GPT-2's checkpoint where the two have the same.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.workloads import mixture

Tree = dict[str, Any]


@dataclass(frozen=True)
class Config:
    """`is_gpt` picks LayerNorm, learned positions, biases, GELU and a tied head over Llama's.

    Attributes:
        is_fused: Whether q, k and v come from one kernel.
        shifts_logits: Whether the loss drops the last logits, rather than taking labels.
        experts: How many MLPs a layer has, of which each token gets `chosen`. With 0 it is dense.
        wrap_mixture: Goes around `mixture.sorted_mlps`.
    """

    layers: int
    dim: int
    mlp_dim: int
    heads: int
    kv_heads: int
    depth: int
    vocabulary: int
    is_gpt: bool = False
    is_fused: bool = False
    shifts_logits: bool = False
    is_scanned: bool = False
    remat: bool = False
    attention: Any = "xla"
    dtype: Any = jnp.bfloat16
    experts: int = 0
    chosen: int = 2
    wrap_mixture: Callable[[Any], Any] = lambda function: function


GPT2 = Config(12, 768, 3072, 12, 12, 64, 50_257, is_gpt=True, is_fused=True)
QWEN_7B = Config(28, 3584, 18_944, 28, 4, 128, 152_064)
LLAMA_8B = Config(32, 4096, 14_336, 32, 8, 128, 128_256)
LLAMA_405B = Config(126, 16_384, 53_248, 128, 8, 128, 128_256)
MIXTRAL = Config(32, 4096, 14_336, 32, 8, 128, 32_000, experts=8)
QWEN3_30B = Config(48, 2048, 768, 32, 4, 128, 151_936, experts=128, chosen=8)
_GPT_POSITIONS = 1024


def weight_shapes(config: Config) -> Tree:
    """Float32, as `jax.ShapeDtypeStruct`s."""

    def array(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    def linear(inputs: int, outputs: int) -> Tree:
        return {"weight": array(inputs, outputs)} | ({"bias": array(outputs)} if is_gpt else {})

    def norm() -> Tree:
        return {"weight": array(dim)} | ({"bias": array(dim)} if is_gpt else {})

    dim, is_gpt = config.dim, config.is_gpt
    queries, keys = config.heads * config.depth, config.kv_heads * config.depth
    attention = {"q": linear(dim, queries), "k": linear(dim, keys), "v": linear(dim, keys)}
    attention = {"c_attn": linear(dim, queries + 2 * keys)} if config.is_fused else attention
    mlp = {"c_fc": linear(dim, config.mlp_dim), "c_proj": linear(config.mlp_dim, dim)}
    mlp |= {} if is_gpt else {"gate": linear(dim, config.mlp_dim)}
    if config.experts:
        stacks = {name: array(config.experts, *each["weight"].shape) for name, each in mlp.items()}
        mlp = {"router": linear(dim, config.experts), "experts": stacks}
    attention["c_proj"] = linear(queries, dim)
    block = {"ln_1": norm(), "attn": attention, "ln_2": norm(), "mlp": mlp}
    stack = jax.tree.map(lambda leaf: array(config.layers, *leaf.shape), block)
    weights = {"wte": {"weight": array(config.vocabulary, dim)}, "ln_f": norm()}
    if is_gpt:
        weights["wpe"] = {"weight": array(_GPT_POSITIONS, dim)}
    else:
        weights["head"] = linear(dim, config.vocabulary)
    return {**weights, "h": stack if config.is_scanned else [block] * config.layers}


def _linear(weights: Tree, x: jax.Array) -> jax.Array:
    y = x @ weights["weight"].astype(x.dtype)
    return y + weights["bias"].astype(x.dtype) if "bias" in weights else y


def _norm(weights: Tree, x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    if "bias" in weights:
        wide -= wide.mean(-1, keepdims=True)
    wide *= jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-5) * weights["weight"]
    return (wide + weights["bias"] if "bias" in weights else wide).astype(x.dtype)


def _rotated(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 5e5 ** -(jnp.arange(half) / half)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def _block(config: Config, x: jax.Array, weights: Tree) -> jax.Array:
    attention, mlp, normed = weights["attn"], weights["mlp"], _norm(weights["ln_1"], x)
    if config.is_fused:
        parts = jnp.split(_linear(attention["c_attn"], normed), 3, -1)
    else:
        parts = [_linear(attention[name], normed) for name in "qkv"]
    q, k, v = (part.reshape(*x.shape[:2], -1, config.depth) for part in parts)
    if not config.is_gpt:
        q, k = _rotated(q), _rotated(k)
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=config.attention)
    x += _linear(attention["c_proj"], mixed.reshape(*x.shape[:2], -1))
    normed = _norm(weights["ln_2"], x)
    if config.experts:
        scores, choices = jax.lax.top_k(_linear(mlp["router"], normed), config.chosen)
        stacks = (mlp["experts"][name].astype(x.dtype) for name in ("gate", "c_fc", "c_proj"))
        results = config.wrap_mixture(mixture.sorted_mlps)(normed, choices, *stacks)
        return x + (jax.nn.softmax(scores)[..., None] * results).sum(-2)
    hidden = _linear(mlp["c_fc"], normed)
    hidden = (
        jax.nn.gelu(hidden) if config.is_gpt else hidden * jax.nn.silu(_linear(mlp["gate"], normed))
    )
    return x + _linear(mlp["c_proj"], hidden)


def loss(config: Config, weights: Tree, batch: Tree) -> jax.Array:
    tokens, table = batch["tokens"], weights["wte"]["weight"].astype(config.dtype)
    x, block = table[tokens], functools.partial(_block, config)
    if config.is_gpt:
        x += weights["wpe"]["weight"][: tokens.shape[1]].astype(x.dtype)
    block = jax.checkpoint(block) if config.remat else block
    if config.is_scanned:
        x, _ = jax.lax.scan(lambda x, layer: (block(x, layer), None), x, weights["h"])
    else:
        x = functools.reduce(block, weights["h"], x)
    x = _norm(weights["ln_f"], x)
    logits = (x @ table.T if config.is_gpt else _linear(weights["head"], x)).astype(jnp.float32)
    pair = (logits[:, :-1], tokens[:, 1:]) if config.shifts_logits else (logits, batch["labels"])
    return optax.softmax_cross_entropy_with_integer_labels(*pair).mean()


def make_step(config: Config, optimizer: optax.GradientTransformation) -> Any:
    """A step from `(weights, optimizer's state, batch)` to the new state and the loss."""

    def step(weights: Tree, state: Any, batch: Tree) -> tuple[Tree, Any, jax.Array]:
        value, gradients = jax.value_and_grad(functools.partial(loss, config))(weights, batch)
        updates, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state, value

    return step
