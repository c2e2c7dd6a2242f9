"""Gathered activations and repeated work are named with their line, if they matter."""

import linecache
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import autoshard as ash
from tests.report.plans import h100s
from tests.support import DP, sgd, shaped

WEIGHTS, ROWS = [shaped(1024, 1024)] * 4, shaped(65536, 1024)


def advice_on(shape, strategies, function, *args, kind):
    """The code on the lines that this kind of advice names."""
    plan = ash.parallelize(h100s(shape), *strategies)(function).plan(*args)
    problems = " ".join(advice.problem for advice in plan.advice if advice.kind == kind)
    lines = re.findall(r"test_waste.py:(\d+)", problems)
    return "".join(linecache.getline(__file__, int(line)) for line in lines)


def model(weights, x, mix=lambda x: x):
    for w in weights:
        x = mix(jnp.tanh(x @ w))
    return (x**2).mean()


@pytest.mark.parametrize(
    ("mix", "word"),
    [
        (lambda x: jnp.fft.fft(x, axis=0).real, "fft"),
        (lambda x: lax.reduce_window(x, 0.0, lax.add, (3, 1), (1, 1), "SAME"), "reduce_window"),
    ],
)
def test_a_gather_of_activations(mix, word):
    step = sgd(lambda weights, x: model(weights, x, mix))
    assert word in advice_on({"dp": 8}, [ash.FSDP("dp")], step, WEIGHTS, ROWS, kind="gather")


def test_a_trifling_gather_and_fsdps_own_are_not_named():
    step = sgd(lambda weights, x: model(weights, x) + jnp.sort(x[:, 0])[0])
    for kind in ("gather", "repeated"):
        assert not advice_on({"dp": 8}, [ash.FSDP("dp")], step, WEIGHTS, ROWS, kind=kind)


def test_work_on_the_gathered_batch():
    step = sgd(
        lambda weights, x: model(weights, x, lambda x: jnp.sort(lax.stop_gradient(x), 0) * x)
    )
    assert "sort" in advice_on({"dp": 8}, [DP], step, WEIGHTS, ROWS, kind="repeated")


def test_an_annotation_that_makes_all_later_work_whole():
    step = sgd(lambda weights, x: model(weights, ash.reshard(x, jax.P())))
    code = advice_on({"dp": 8}, [DP], step, WEIGHTS, ROWS, kind="repeated")
    assert "reshard" in code
    assert "x @ w" in code


def test_attention_with_fewer_heads_than_devices():
    def loss(params, x):
        q, k, v = ((x @ params[name]).reshape(*x.shape[:2], 2, -1) for name in "qkv")
        return (jax.nn.dot_product_attention(q, k, v).reshape(x.shape) @ params["o"]).mean()

    params = dict.fromkeys("qkvo", shaped(256, 256))
    tensor = ash.TensorParallel("tp", column=["q", "k", "v"], row="o")
    code = advice_on({"tp": 4}, [tensor], sgd(loss), params, shaped(4, 4096, 256), kind="padding")
    assert "reshape" in code


def test_an_update_on_whole_matrices():
    def step(weights, x):
        return [w - g @ g.T @ g for w, g in zip(weights, jax.grad(model)(weights, x), strict=True)]

    assert "g.T" in advice_on(
        {"dp": 8}, [DP], step, [shaped(8192, 8192)], shaped(64, 8192), kind="repeated"
    )


def test_a_second_pass_over_the_microbatches():
    step = sgd(lambda weights, x: jnp.sqrt(model(weights, x)))
    assert "mean()" in advice_on(
        {"dp": 2}, [DP, ash.Microbatch(4)], step, WEIGHTS, ROWS, kind="repeated"
    )


def test_weights_that_are_gathered_for_each_token():
    def generate(weights, x):
        return lax.scan(lambda x, _: (x * model(weights, x), None), x, length=100)[0]

    for keeps in (False, True):
        fsdp = ash.FSDP("dp", reshard_after_forward=not keeps)
        code = advice_on({"dp": 8}, [fsdp], generate, WEIGHTS, shaped(8, 1024), kind="repeated")
        assert ("lax.scan" in code) != keeps


def test_a_cond_that_runs_every_branch():
    def loss(weights, flag, x):
        return lax.cond(flag, model, lambda weights, x: model(weights, -x), weights, x)

    args = WEIGHTS, shaped(dtype="bool"), ROWS
    assert "lax.cond" in advice_on({"pp": 2}, [ash.Pipeline("pp")], loss, *args, kind="repeated")


def test_a_loop_that_runs_again_for_a_print():
    def advance(state):
        jax.debug.print("{}", state[1].mean())
        return state[0] + 1, jnp.tanh(state[1] @ state[2]), state[2]

    def step(weights, x):
        return lax.while_loop(lambda state: state[0] < 4, advance, (0, x, weights[0]))[1]

    strategies = [DP, ash.Microbatch(4)]
    assert "while_loop" in advice_on({"dp": 2}, strategies, step, WEIGHTS, ROWS, kind="repeated")


def test_the_users_own_gather():
    @jax.shard_map(in_specs=jax.P("dp"), out_specs=jax.P("dp"))
    def mix(x):
        return x + lax.all_gather(x, "dp").max(0)

    def step(weights, x):
        return model(weights, x, mix)

    assert "all_gather" in advice_on({"dp": 8}, [DP], step, WEIGHTS, ROWS, kind="gather")
