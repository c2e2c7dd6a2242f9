"""The baseline for pipelines: GPipe over stacked layers, as one plain-JAX SPMD program.

Every device runs the same loop on its own layers and passes activations to the next with
`ppermute`. The embedding and the head run outside the loop, with their rows split over the devices.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.workloads import llama
from benchmarks.workloads.workload import Batch


def spmd_gpipe(config: llama.Config, mesh: Mesh, microbatches: int) -> Callable[[Batch], jax.Array]:
    """A function that takes one training step from the workload's own initial weights."""
    model, stages = llama.Llama(config, nnx.Rngs(0)), mesh.shape["pp"]
    block_def, norm_def = nnx.graphdef(model.blocks[0]), nnx.graphdef(model.norm)
    layers = jax.tree.map(lambda *xs: jnp.stack(xs), *map(nnx.state, model.blocks))
    params = {"layers": layers, "table": model.embed.embedding[...], "norm": nnx.state(model.norm)}
    specs = {"layers": P("pp"), "table": P(), "norm": P()}
    params = jax.device_put(
        params, {name: NamedSharding(mesh, spec) for name, spec in specs.items()}
    )
    optimizer = llama.optimizer_chain()

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(P("pp"), P(), P()), out_specs=P("pp"))
    def run_stages(layers: Any, inputs: jax.Array, valid: jax.Array) -> jax.Array:
        stage = lax.axis_index("pp")

        def tick(received: jax.Array, time: jax.Array) -> tuple[jax.Array, jax.Array]:
            current = jnp.clip(time - stage, 0, microbatches - 1)
            x = jnp.where(stage == 0, inputs[current], received)
            shared = llama.attention_inputs(config, valid[current])
            for i in range(config.layers // stages):
                x = nnx.merge(block_def, jax.tree.map(lambda w, i=i: w[i], layers))(x, *shared)
            return lax.ppermute(x, "pp", [(i, i + 1) for i in range(stages - 1)]), x

        empty = lax.pcast(jnp.zeros_like(inputs[0]), "pp", to="varying")
        outputs = lax.scan(tick, empty, jnp.arange(microbatches + stages - 1))[1][stages - 1 :]
        finished = jnp.where(stage == stages - 1, outputs, 0).reshape(-1, *inputs.shape[2:])
        return lax.psum_scatter(finished, "pp", tiled=True)

    def loss_fn(params: Any, batch: Batch) -> jax.Array:
        tokens, valid = (
            batch[name].reshape(microbatches, -1, config.length) for name in ("tokens", "valid")
        )
        x = run_stages(params["layers"], params["table"][tokens], valid)
        return llama.token_loss(
            nnx.merge(norm_def, params["norm"])(x) @ params["table"].T, batch["labels"]
        )

    state = params, optimizer.init(params)
    shardings = jax.tree.map(lambda x: x.sharding if x.ndim else NamedSharding(mesh, P()), state)

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=(shardings, None))
    def update(state: Any, batch: Batch) -> tuple[Any, jax.Array]:
        loss, grads = jax.value_and_grad(loss_fn)(state[0], batch)
        updates, slots = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), slots), loss

    state = jax.device_put(state, shardings)

    def step(batch: Batch) -> jax.Array:
        nonlocal state
        state, loss = update(state, batch)
        return loss

    return step
