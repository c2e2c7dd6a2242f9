"""Callbacks in micro-batches and pipelines: one device's calls, with the same values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import autoshard as ash
from tests.support import DP, assert_same, normal, over_time

X, STACK = normal(8, 8), normal(4, 8, 8) / 3
SCALAR = jax.ShapeDtypeStruct((), np.float32)


class Host:
    def __init__(self):
        self.seen = []

    def log(self, value):
        jax.debug.callback(lambda x: self.seen.append(np.asarray(x)), value, ordered=True)

    def ask(self):
        def count():
            self.seen.append(np.float32(len(self.seen) + 1))
            return self.seen[-1]

        return io_callback(count, SCALAR, ordered=True)


def layers(stack, x, each=lambda h, w: h):
    return lax.scan(lambda h, w: (jnp.tanh(each(h, w) @ w), None), x, stack)[0]


def weights_in_a_scan(host, stack, x):
    return layers(stack, x, lambda h, w: host.log(jnp.linalg.norm(w)) or h)


def rows_in_a_scan(host, stack, x):
    return layers(stack, x, lambda h, w: host.log(h) or host.log(h.std()) or h)


def a_cond_in_a_scan(host, stack, x):
    def sometimes(h, w):
        return lax.cond(w.sum() > 0, lambda: host.log(h.mean()) or h / 2, lambda: h)

    return layers(stack, x, sometimes)


def a_while(host, stack, x):
    def halve(state):
        host.log(state[0])
        host.log(state[1].sum())
        return state[0] + 1, state[1] / 2

    return lax.while_loop(lambda state: state[0] < 3, halve, (0, layers(stack, x)))[1]


def an_answer_for_the_model(host, stack, x):
    return layers(stack * host.ask(), x * host.ask())


def an_answer_for_each_layer(host, stack, x):
    return layers(stack, x, lambda h, w: h + host.ask())


def an_answer_in_a_cond(host, stack, x):
    x = lax.cond(stack.sum() > 1e6, lambda: x * host.ask(), lambda: x + host.ask() + host.ask())
    return layers(stack, x)


def a_late_value_before_an_early_one(host, stack, x):
    y = layers(stack, x)
    for value in (y.sum(), jnp.float32(7)):
        io_callback(host.seen.append, None, value, ordered=True)
    return y * host.ask()


def run(wrap, model):
    host = Host()
    result = wrap(lambda stack, batch: (model(host, stack, batch) ** 2).mean())(STACK, X)
    jax.block_until_ready(result)
    jax.effects_barrier()
    return result, host.seen


def parallel(strategy):
    return ash.parallelize(ash.make_mesh({"pp": 2, "dp": 2}), DP, strategy)


@over_time
@pytest.mark.parametrize(
    "model",
    [
        weights_in_a_scan,
        rows_in_a_scan,
        a_cond_in_a_scan,
        a_while,
        an_answer_for_the_model,
        an_answer_for_each_layer,
        an_answer_in_a_cond,
        a_late_value_before_an_early_one,
    ],
)
def test_effects_run_once_and_in_order(model, strategy):
    assert_same(run(parallel(strategy), model), run(jax.jit, model))


def test_a_long_scan_is_not_unrolled_for_a_print():
    def long_scan(host, stack, x):
        def step(h, i):
            host.log(h.mean() + i)
            return jnp.tanh(h @ stack[0]), None

        return lax.scan(step, x, jnp.arange(300))[0]

    assert_same(run(parallel(ash.Microbatch(2)), long_scan), run(jax.jit, long_scan))


def test_an_answer_that_rows_need_inside_a_while_is_refused():
    def asking(host, stack, x):
        return lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * host.ask()), (0, x))[
            1
        ]

    with pytest.raises(ash.CouplingError, match=r"test_effects.py:\d+: io_callback must run once"):
        run(parallel(ash.Microbatch(2)), asking)


@over_time
def test_a_number_drawn_with_no_key_is_the_same_everywhere(strategy):
    def noisy(stack, batch):
        return layers(stack, batch) * 0 + lax.rng_uniform(1.0, 2.0, ())

    result = np.asarray(parallel(strategy)(noisy)(STACK, X))
    assert result.min() == result.max() >= 1


def test_a_pure_callback_in_a_branch_that_is_not_taken_does_not_run():
    calls, like = [], jax.ShapeDtypeStruct(STACK.shape, STACK.dtype)

    def step(stack, batch):
        new = stack - jax.grad(lambda stack: layers(stack, batch).sum())(stack)
        complain = functools.partial(jax.pure_callback, lambda x: calls.append(x) or x, like)
        return lax.cond(jnp.isnan(new).any(), complain, lambda x: x, new)

    assert_same(parallel(ash.Pipeline("pp"))(step)(STACK, X), jax.jit(step)(STACK, X))
    assert not calls
