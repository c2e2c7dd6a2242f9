"""The reference mixture of experts, as in Mixtral. It sorts its tokens, and drops none."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike


class Experts(nnx.Module):
    """A stack of gated MLPs, for rows that are sorted by expert."""

    def __init__(
        self, count: int, dim: int, mlp_dim: int, initializer: nnx.Initializer, rngs: nnx.Rngs
    ) -> None:
        self.gate = nnx.Param(initializer(rngs.params(), (count, dim, mlp_dim)))
        self.up = nnx.Param(initializer(rngs.params(), (count, dim, mlp_dim)))
        self.down = nnx.Param(initializer(rngs.params(), (count, mlp_dim, dim)))

    def __call__(self, x: jax.Array, counts: jax.Array) -> jax.Array:
        def apply(x: jax.Array, weights: nnx.Param[jax.Array]) -> jax.Array:
            return lax.ragged_dot(x, weights[...].astype(x.dtype), counts)

        return apply(jax.nn.silu(apply(x, self.gate)) * apply(x, self.up), self.down)


class Mixture(nnx.Module):
    """Gives each token to its `chosen` best experts, and weights their results by a softmax."""

    def __init__(self, router: nnx.Linear, experts: Experts, chosen: int, dtype: DTypeLike) -> None:
        self.router, self.experts, self.chosen, self.dtype = router, experts, chosen, dtype

    def __call__(self, x: jax.Array) -> jax.Array:
        tokens = x.reshape(-1, x.shape[-1]).astype(self.dtype)
        scores, choices = lax.top_k(self.router(tokens).astype(jnp.float32), self.chosen)
        order = jnp.argsort(choices.ravel())
        counts = jnp.bincount(choices.ravel(), length=self.router.out_features)
        results = self.experts(tokens[order // self.chosen], counts)[jnp.argsort(order)]
        shares = jax.nn.softmax(scores).astype(self.dtype)[..., None]
        return (shares * results.reshape(len(tokens), self.chosen, -1)).sum(1).reshape(x.shape)
