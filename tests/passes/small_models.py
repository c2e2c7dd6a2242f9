"""Models as plain functions and pytrees, whose names say nothing about their layers."""

import jax
import jax.numpy as jnp
import optax
from jax import lax

import autoshard as ash
from tests.support import assert_plan_is_true, assert_same, integers, normal


def weights(*shapes):
    return [normal(*shape, seed=i) / shape[-2] ** 0.5 for i, shape in enumerate(shapes)]


def sgd(loss_fn):
    def step(params, batch):
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        return jax.tree.map(lambda p, g: p - 0.5 * g, params, grads), loss

    return step


def planned(loss_fn, params, batch, mesh, *strategies, **options):
    step = ash.parallelize(ash.make_mesh(mesh), *strategies, **options)(sgd(loss_fn))
    return step.plan(params, batch)


def trained(loss_fn, params, batch, mesh, *strategies, **options):
    """Compares one update with one device's and the plan with the program, and returns the plan."""
    step = ash.parallelize(ash.make_mesh(mesh), *strategies, **options)(sgd(loss_fn))
    assert_same(step(params, batch), jax.jit(sgd(loss_fn))(params, batch))
    plan = step.plan(params, batch)
    if plan.lowering == "shard_map" and not plan.pipeline:
        assert_plan_is_true(plan)
    return plan


def split_dims(plan, axis):
    """The dimension that `axis` splits in each parameter, or None."""

    def dim(sharding):
        entries = [(entry,) if isinstance(entry, str) else entry or () for entry in sharding.spec]
        return next((dim for dim, axes in enumerate(entries) if axis in axes), None)

    return jax.tree.map(dim, plan.shardings[0])


def norm(x):
    return x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)


def attention(x, q, k, v, out, mask, depth=4):
    rows, length, _ = x.shape
    q, k, v = ((x @ w).reshape(rows, length, -1, depth) for w in (q, k, v))
    k, v = (jnp.repeat(t, q.shape[2] // t.shape[2], axis=2) for t in (k, v))
    scores = jnp.where(mask, jnp.einsum("bqhd,bkhd->bhqk", q, k) / depth, -1e9)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(rows, length, -1) @ out


def block(x, layer, mask):
    x = x + attention(norm(x), *layer[:4], mask)
    return x + jnp.tanh(norm(x) @ layer[4]) @ layer[5]


def decoder_weights(layers=1, kv=16, scanned=False):
    shapes = [(16, 16), (16, kv), (16, kv), (16, 16), (16, 48), (48, 16)]
    if scanned:
        stack = weights(*((layers, *shape) for shape in shapes))
    else:
        flat = weights(*shapes * layers)
        stack = [flat[i : i + 6] for i in range(0, len(flat), 6)]
    return {"table": normal(64, 16) / 4, "layers": stack}


def decoder(params, tokens, mask=None):
    x, layers = jnp.asarray(params["table"])[tokens], params["layers"]
    if mask is None:
        mask = jnp.tril(jnp.ones((tokens.shape[1],) * 2, bool))
    if isinstance(layers[0], list):
        for layer in layers:
            x = block(x, layer, mask)
    else:
        x, _ = lax.scan(lambda x, layer: (block(x, layer, mask), None), x, layers)
    return norm(x) @ params["table"].T


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def decoder_loss(params, batch):
    return cross_entropy(decoder(params, batch["tokens"]), batch["labels"])


def text(rows=8, length=8):
    tokens = integers(64, rows, length + 1)
    return {"tokens": tokens[:, :-1], "labels": tokens[:, 1:]}
