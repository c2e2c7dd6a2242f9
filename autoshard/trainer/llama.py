"""The reference Llama: an ordinary NNX model for one device."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from autoshard.config.settings import LlamaSettings, Remat
from autoshard.trainer.mixture import Experts, Mixture

Rotation = tuple[jax.Array, jax.Array]
Run = Callable[["Block", jax.Array, Rotation], jax.Array]
Kernel = Literal["xla", "cudnn"]

STACKED = "stacked"
"""Stands where a layer's number would, so that `blocks.*.mlp` names scanned layers too."""

INITIALIZER = nnx.initializers.normal(stddev=0.02)

Linear = partial(nnx.Linear, use_bias=False, kernel_init=INITIALIZER)


def rope_frequencies(settings: LlamaSettings) -> np.ndarray:
    """Radians for each position, of shape (head_dim / 2,)."""
    width = settings.head_width
    frequencies = settings.rope_theta ** (-np.arange(0, width, 2) / width)
    if scaling := settings.rope_scaling:
        # Pairs that turn often within the original context keep their speed; slow ones are
        # slowed by `factor`, and those between are blended.
        turns = frequencies * scaling.original_max_position_embeddings / (2 * np.pi)
        kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
        frequencies *= kept + (1 - kept) / scaling.factor
    return frequencies.astype(np.float32)


def rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    """Turns feature i with feature i + head_dim / 2, as Hugging Face's weights expect."""
    cos, sin = rotation
    first, second = jnp.split(x, 2, axis=-1)
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return turned.astype(x.dtype)


def is_costly_to_recompute(primitive: Any, *operands: Any, **params: Any) -> bool:
    """Selective remat keeps products with weights, and the results of fused attention."""
    return primitive.name in ("dot_product_attention_fwd_wrapper", "ragged_dot_general") or (
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable(primitive, *operands, **params)
    )


class Attention(nnx.Module):
    def __init__(
        self, settings: LlamaSettings, dtype: DTypeLike, kernel: Kernel, rngs: nnx.Rngs
    ) -> None:
        self.head_dim, self.implementation = settings.head_width, kernel
        query_dim = settings.heads * self.head_dim
        key_dim = settings.key_value_heads * self.head_dim
        self.q = Linear(settings.dim, query_dim, dtype=dtype, rngs=rngs)
        self.k = Linear(settings.dim, key_dim, dtype=dtype, rngs=rngs)
        self.v = Linear(settings.dim, key_dim, dtype=dtype, rngs=rngs)
        self.out = Linear(query_dim, settings.dim, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array, rotation: Rotation) -> jax.Array:
        rows, length, _ = x.shape
        q, k, v = (
            project(x).reshape(rows, length, -1, self.head_dim)
            for project in (self.q, self.k, self.v)
        )
        q, k = rotate(q, rotation), rotate(k, rotation)
        mixed = jax.nn.dot_product_attention(
            q, k, v, is_causal=True, implementation=self.implementation
        )
        return self.out(mixed.reshape(rows, length, -1))


class MLP(nnx.Module):
    def __init__(self, settings: LlamaSettings, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.gate = Linear(settings.dim, settings.mlp_dim, dtype=dtype, rngs=rngs)
        self.up = Linear(settings.dim, settings.mlp_dim, dtype=dtype, rngs=rngs)
        self.down = Linear(settings.mlp_dim, settings.dim, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))


def _feed_forward(settings: LlamaSettings, dtype: DTypeLike, rngs: nnx.Rngs) -> MLP | Mixture:
    if settings.experts is None:
        return MLP(settings, dtype, rngs)
    router = Linear(settings.dim, settings.experts, dtype=dtype, rngs=rngs)
    experts = Experts(settings.experts, settings.dim, settings.mlp_dim, INITIALIZER, rngs)
    return Mixture(router, experts, settings.experts_per_token, dtype)


class Block(nnx.Module):
    """`run` is `run_block`, perhaps under remat."""

    def __init__(
        self, settings: LlamaSettings, dtype: DTypeLike, kernel: Kernel, run: Run, rngs: nnx.Rngs
    ) -> None:
        norm = partial(nnx.RMSNorm, settings.dim, epsilon=settings.norm_eps, dtype=dtype, rngs=rngs)
        self.run = run
        self.attn_norm = norm()
        self.attn = Attention(settings, dtype, kernel, rngs)
        self.mlp_norm = norm()
        self.mlp = _feed_forward(settings, dtype, rngs)

    def __call__(self, x: jax.Array, rotation: Rotation) -> jax.Array:
        return self.run(self, x, rotation)


def run_block(block: Block, x: jax.Array, rotation: Rotation) -> jax.Array:
    x = x + block.attn(block.attn_norm(x), rotation)
    return x + block.mlp(block.mlp_norm(x))


@cache
def with_remat(remat: Remat, is_scanned: bool) -> Run:
    """One function for all blocks, so that JAX traces it once."""
    if remat == "none":
        return run_block
    policy = is_costly_to_recompute if remat == "selective" else None
    # XLA cannot merge work across loops, so a scan needs no barrier against that.
    return nnx.remat(run_block, policy=policy, prevent_cse=not is_scanned)


@nnx.scan(in_axes=(0, nnx.Carry, None), out_axes=nnx.Carry)
def run_stacked(block: Block, x: jax.Array, rotation: Rotation) -> jax.Array:
    return block(x, rotation)


class Llama(nnx.Module):
    """Parameters are float32, and activations `dtype`. With tied embeddings there is no `head`.

    A seed gives the same weights whatever the options.

    Args:
        remat: What the backward pass recomputes of each block: nothing, what is cheap, or all.
        scan_layers: Whether the blocks' weights are stacked, and one block's code loops over them.
        attention: The implementation of `jax.nn.dot_product_attention`.
    """

    def __init__(
        self,
        settings: LlamaSettings,
        *,
        dtype: DTypeLike = jnp.float32,
        remat: Remat = "none",
        scan_layers: bool = False,
        attention: Kernel = "xla",
        rngs: nnx.Rngs,
    ) -> None:
        vocab_size, dim = settings.vocab_size, settings.dim
        if vocab_size is None:
            raise ValueError("Llama needs settings with a vocab_size.")

        def make_block(key: jax.Array) -> Block:
            return Block(settings, dtype, attention, with_remat(remat, scan_layers), nnx.Rngs(key))

        self.settings, self.scan_layers = settings, scan_layers
        self.embed = nnx.Embed(vocab_size, dim, dtype=dtype, embedding_init=INITIALIZER, rngs=rngs)
        keys = jax.random.split(rngs.params(), settings.layers)
        self.blocks: Any = (
            nnx.Dict({STACKED: nnx.vmap(make_block)(keys)})
            if scan_layers
            else nnx.List(map(nnx.jit(make_block), keys))  # Traced once, however many there are.
        )
        self.norm = nnx.RMSNorm(dim, epsilon=settings.norm_eps, dtype=dtype, rngs=rngs)
        if not settings.tie_embeddings:
            self.head = Linear(dim, vocab_size, dtype=dtype, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Logits (rows, length, vocab_size) for the token after each of `tokens` (rows, length)."""
        positions = jnp.arange(tokens.shape[1], dtype=jnp.float32)
        angles = positions[:, None, None] * rope_frequencies(self.settings)
        rotation = jnp.cos(angles), jnp.sin(angles)
        x = self.embed(tokens)
        if self.scan_layers:
            x = run_stacked(self.blocks[STACKED], x, rotation)
        else:
            for block in self.blocks:
                x = block(x, rotation)
        x = self.norm(x)
        return self.embed.attend(x) if self.settings.tie_embeddings else self.head(x)
