"""Values of the whole batch inside scans, conds and remats, and those that only metrics need."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import autoshard as ash
from tests.support import DP, assert_same, check, has_two_passes, normal, over_time

X = normal(8, 8)
LAYERS = {f"layer_{i}": normal(8, 8, seed=i) / 2 for i in range(2)}
STACK = {"layers": normal(4, 8, 8) / 2}
MESH = {"pp": 2, "dp": 2}


def exact(step, *args, strategy, batch_split=DP):
    return check(step, *args, mesh=ash.make_mesh(MESH), strategies=(batch_split, strategy))


def model(params, x):
    for w in params.values():
        x = jnp.tanh(x @ w)
    return x


def balanced(x, w):
    y = jnp.tanh(x @ w)
    return y, (y.mean(0) * (y > 0).mean(0)).sum()


@over_time
@pytest.mark.parametrize("layer", [balanced, jax.checkpoint(balanced)], ids=["plain", "remat"])
def test_a_balance_loss_in_scanned_layers(layer, strategy):
    def loss(params, x):
        y, balance = lax.scan(layer, x, params["layers"])
        return (y**2).mean() + balance.sum()

    step = jax.value_and_grad(loss)
    plan = exact(step, STACK, X, strategy=strategy, batch_split=ash.FSDP("dp"))
    assert has_two_passes(plan)
    assert any("unrolled" in note for note in plan.notes)
    assert not any("params.layers" in c.reason for c in plan.collectives if c.axes == ("pp",))


@over_time
def test_a_balance_loss_under_remat(strategy):
    def loss(params, x):
        total = 0
        for w in params.values():
            x, balance = jax.checkpoint(balanced)(x, w)
            total += balance
        return (x**2).mean() + total

    assert has_two_passes(exact(jax.grad(loss), LAYERS, X, strategy=strategy))


@over_time
def test_a_count_of_labels_under_remat_is_no_coupling(strategy):
    @jax.checkpoint
    def head(y, kept):
        return (jnp.sin(y) * kept).sum() / kept.sum()

    gradient = jax.grad(lambda params, x: head(model(params, x), x > 0))
    assert not has_two_passes(exact(gradient, LAYERS, X, strategy=strategy))


@over_time
def test_metrics_cost_no_second_pass(strategy):
    def loss(params, logs, x):
        y = model(params, x)
        size = lax.cond(logs, lambda: jnp.sqrt((y**2).mean()), lambda: 0.0)
        return (y**2).mean(), lax.stop_gradient((y.sum(1).std(), size))

    plan = exact(jax.grad(loss, has_aux=True), LAYERS, True, X, strategy=strategy)
    assert not has_two_passes(plan)


def normalising_scan(params, x, length=3):
    def layer(x, _):
        y = model(params, x)
        return y - y.mean(0), None

    return lax.scan(layer, x, length=length)[0]


def three_updates(params, x):
    for _ in range(3):
        grads = jax.grad(lambda params: model(params, x).sum())(params)
        params = jax.tree.map(jnp.subtract, params, grads)
    return params


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (normalising_scan, "more such values follow"),
        (three_updates, "more such values follow"),
        (lambda p, x: normalising_scan(p, x, 10_000), "scan of more than 256"),
        (lambda p, x: lax.while_loop(lambda x: x.sum() > 1, lambda x: model(p, x), x), "a while"),
    ],
)
def test_what_two_passes_cannot_do_is_refused(step, message):
    parallel = ash.parallelize(ash.make_mesh(MESH), DP, ash.Microbatch(2))(step)
    with pytest.raises(ash.CouplingError, match=rf"test_couplings.py:\d+.*{message}"):
        parallel.plan(LAYERS, X)


@over_time
def test_local_statistics_leave_an_update_to_the_whole_batchs_gradient(strategy):
    """As in a GAN, where the generator's step sees the updated discriminator."""

    def loss(params, x):
        for w in params.values():
            x = x @ w
            x = jnp.tanh(x - x.mean(0))
        return (x**3).mean()

    def step(params, x, loss=loss):
        grads = jax.grad(loss)(params, x)
        params = jax.tree.map(lambda p, g: p - g / jnp.linalg.norm(g), params, grads)
        return params, loss(params, x)

    def by_halves(params, x):
        return (loss(params, x[:4]) + loss(params, x[4:])) / 2

    local = dataclasses.replace(strategy, coupling="local")
    parallel = ash.parallelize(ash.make_mesh({"pp": 2}), local)(step)
    assert_same(parallel(LAYERS, X), jax.jit(lambda *args: step(*args, by_halves))(LAYERS, X))


def _with_empty_split(x):
    return jnp.concatenate(jnp.split(x, [0, 4], axis=1)[::-1], 1)


ROW_WISE = {
    "an empty split": _with_empty_split,
    "no rows joined or split off": lambda x: jnp.split(jnp.concatenate([x[:0], x]), [0])[1],
    "associative_scan": lambda x: lax.associative_scan(jnp.add, x, axis=1) / 4,
    "an empty carry": lambda x: lax.scan(
        lambda c, _: ((c[0] / 2, c[1]), None), (x, x[:, :0]), length=2
    )[0][0],
    "a constant cond": lambda x: lax.cond(jnp.asarray(3) > 4, lambda x: x - x.mean(0), jnp.sin, x),
    "a platform's cond": lambda x: lax.platform_dependent(
        x, tpu=lambda x: x[::-1], default=jnp.sin
    ),
    "diag": lambda x: jax.vmap(lambda row: jnp.diag(jnp.outer(row, row)))(x),
    "own rows in a cond": lambda x: lax.cond(
        jnp.isfinite(X[0, 0] * LAYERS["layer_0"]).all(),
        lambda x: x * x[jnp.arange(8), 0 * jnp.arange(8), None],
        jnp.sin,
        x,
    ),
}


@pytest.mark.parametrize("name", ROW_WISE)
def test_work_on_single_rows_is_no_coupling(name):
    def loss(params, x):
        for w in params.values():
            x = ROW_WISE[name](jnp.tanh(x @ w))
        return (x**2).mean()

    plan = exact(jax.grad(loss), LAYERS, X, strategy=ash.Microbatch(2))
    assert not has_two_passes(plan)
    assert {collective.kind for collective in plan.collectives} == {"all-reduce"}


@over_time
@pytest.mark.parametrize("holder", ["scan", "cond"])
def test_a_running_loss_may_pass_through_later_layers(holder, strategy):
    def loss(params, flag, x):
        def layer(carry, _=None):
            y = jnp.tanh(carry[0] @ params["layer_1"])
            return (y, jnp.sqrt(carry[1]) + (y**2).mean()), None

        x = jnp.tanh(x @ params["layer_0"])
        carry = x, lax.stop_gradient((x**2).mean())
        if holder == "scan":
            x, running = lax.scan(layer, carry, length=9)[0]
        else:
            x, running = lax.cond(flag, lambda c: layer(c)[0], lambda c: c, carry)
        return (x**2).mean(), running

    plan = exact(jax.grad(loss, has_aux=True), LAYERS, True, X, strategy=strategy)
    assert not has_two_passes(plan)


def test_a_loss_that_a_scan_sums_from_zero_may_pass_through_a_cond():
    def loss(params, flag, x):
        def layer(carry, _):
            y = jnp.tanh(carry[0] @ params["layer_0"])
            return (y, carry[1] + (y**2).mean()), None

        carry = lax.scan(layer, (x, 0.0), length=2)[0]
        x, running = lax.cond(
            flag, lambda x, s: (x @ params["layer_1"], 2 * s), lambda *c: c, *carry
        )
        return (x**2).mean(), running

    plan = exact(jax.grad(loss, has_aux=True), LAYERS, True, X, strategy=ash.Microbatch(2))
    assert not has_two_passes(plan)


@over_time
def test_a_cond_that_makes_both_rows_and_a_number_from_no_rows(strategy):
    def loss(params, x, flag):
        start, scale = lax.cond(
            flag, lambda: (jnp.ones_like(x), 2.0), lambda: (jnp.zeros_like(x), 3.0)
        )
        return (model(params, (x + start) * jnp.exp(scale)) ** 2).mean()

    plan = exact(jax.value_and_grad(loss), LAYERS, X, jnp.array(True), strategy=strategy)
    assert not has_two_passes(plan)
