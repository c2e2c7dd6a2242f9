"""With `coupling="local"`, statistics are each micro-batch's own, and an update still is not."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import autoshard as ash
from tests.support import assert_same, check, normal

MESH, LOCAL = {"dp": 1}, ash.Microbatch(2, coupling="local")
W, BATCH = normal(8, 8) / 2, normal(8, 8) + jnp.arange(8.0)[:, None] / 4


def loss(w, batch):
    return (jnp.tanh(batch @ w) ** 2).mean()


def attack(w, batch):
    return batch + 0.1 * jax.grad(lambda rows: jnp.tanh(rows @ w).sum())(batch)


def scanned_attack(w, batch):
    return lax.scan(lambda rows, _: (attack(w, rows), None), batch, length=2)[0]


@pytest.mark.parametrize("perturb", [attack, scanned_attack])
def test_statistics_of_rows_that_follow_from_their_own_gradients(perturb):
    def step(w, batch):
        rows = perturb(w, batch)
        return jax.grad(loss)(w, (rows - rows.mean(0)) / rows.std(0))

    halves = [jax.jit(step)(W, half) for half in jnp.split(BATCH, 2)]
    assert_same(ash.parallelize(ash.make_mesh(MESH), LOCAL)(step)(W, BATCH), sum(halves) / 2)


def clipped_per_example(w, batch):
    each = jax.vmap(jax.grad(loss), (None, 0))(w, batch)
    return jnp.clip(each, -0.05, 0.05).mean(0)


def accumulated(w, batch):
    def add(total, scale):
        return total + jax.grad(loss)(w, scale * batch), None

    return lax.scan(add, jnp.zeros_like(w), jnp.array([1.0, 2.0]))[0]


@pytest.mark.parametrize("gradient", [jax.grad(loss), clipped_per_example, accumulated])
def test_an_update_takes_the_whole_batch_though_the_model_runs_again(gradient):
    def step(w, batch):
        new = w - jnp.tanh(20 * gradient(w, batch))
        return new, loss(new, batch)

    check(step, W, BATCH, mesh=ash.make_mesh(MESH), strategies=[LOCAL])
