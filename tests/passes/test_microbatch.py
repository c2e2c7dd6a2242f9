"""Gradient accumulation against one device, and its traffic and memory as compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import autoshard as ash
from tests.support import (
    DP,
    MLP,
    Stack,
    assert_plan_is_true,
    assert_same,
    check,
    check_training,
    compiled_traffic,
    dp8,
    normal,
    regression_batch,
    state_maker,
    train_step,
)

W, X = normal(8, 8) / 2, normal(16, 8)
FOUR = ash.Microbatch(4)


def dp(size):
    return ash.make_mesh({"dp": size})


def test_one_and_seven_labelled_tokens():
    def loss(w, x, kept):
        return jnp.sum((x @ w) ** 2 * kept) / kept.sum() + (w**2).sum()

    kept = np.arange(8) < np.array([[1], [7], [0], [3]])
    plan = check(
        jax.value_and_grad(loss),
        normal(4),
        normal(4, 8, 4),
        kept,
        mesh=dp(2),
        strategies=(DP, ash.Microbatch(2)),
    )
    assert "once" in plan.notes[0]


def test_outputs_come_back_whole_and_in_order_with_no_exchange():
    def step(w, key, x):
        y = ash.reshard(jnp.tanh(x @ w), P("dp")) * jax.random.bernoulli(key, 0.5, x.shape)
        return y, y.argmax(1) + jnp.arange(16), y.max(0), y.min(), (y > 0).any(0)

    plan = check(step, W, jax.random.key(0), X, mesh=dp(4), strategies=(DP, FOUR))
    assert set(compiled_traffic(plan)) == {"all-reduce"}


def traffic_of(*strategies, count):
    decorator = ash.parallelize(dp(2), *strategies, ash.Microbatch(count))
    step, args = check_training(decorator, state_maker(Stack))
    assert_plan_is_true(step.plan(*args))
    return {kind: traffic.sent for kind, traffic in compiled_traffic(step.plan(*args)).items()}


@pytest.mark.parametrize("strategy", [DP, ash.FSDP("dp", stage=1)])
def test_gradients_are_reduced_once_a_step(strategy):
    assert traffic_of(strategy, count=2) == traffic_of(strategy, count=8)


@pytest.mark.parametrize("stage", [2, 3])
def test_fsdp_scatters_each_microbatch(stage):
    few, many = (traffic_of(ash.FSDP("dp", stage=stage), count=count) for count in (2, 8))
    assert many["reduce-scatter"] == 4 * few["reduce-scatter"]
    assert many["all-gather"] == (4 if stage == 3 else 1) * few["all-gather"]


def temporary_bytes(*strategies, rows, layers):
    state = nnx.eval_shape(state_maker(Stack, layers=layers, dim=256, hidden=512))
    step = ash.parallelize(dp8(), *strategies, donate_argnums=(0, 1))(train_step)
    return (
        step.plan(*state, regression_batch(rows, 256))
        .compile()[0]
        .memory_analysis()
        .temp_size_in_bytes
    )


def test_memory_stays_sharded_under_fsdp():
    layer_bytes = 4 * 2 * 256 * 512
    few, many = (temporary_bytes(ash.FSDP("dp"), FOUR, rows=32, layers=n) for n in (4, 12))
    assert many - few < 3 * layer_bytes


def test_activations_shrink():
    whole = temporary_bytes(DP, rows=32_768, layers=2)
    assert temporary_bytes(DP, ash.Microbatch(8), rows=32_768, layers=2) < whole / 3


def contrastive(y, x):
    logits = y @ jnp.sin(y + x).T / 4
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(y))).mean()


@pytest.mark.parametrize(
    "head",
    [
        lambda y, x: jnp.sqrt(jnp.mean(y**2)),
        lambda y, x: (y.mean(0) * (y > 0).mean(0)).sum(),
        contrastive,
    ],
    ids=["root mean square", "balance", "contrastive"],
)
@pytest.mark.parametrize(
    "over_time", [FOUR, ash.Pipeline("pp", microbatches=4)], ids=["loop", "pipeline"]
)
def test_one_round_of_coupling_is_exact(head, over_time):
    gradient = jax.value_and_grad(lambda p, x: head(jnp.tanh(x @ p["a"]) @ p["b"], x))
    mesh = ash.make_mesh({"pp": 2, "dp": 2})
    plan = check(gradient, {"a": W, "b": W.T}, X, mesh=mesh, strategies=(DP, over_time))
    assert "whole batch" in plan.notes[0]


class Normalised(nnx.Module):
    def __init__(self, rngs):
        self.first, self.norm, self.last = MLP(rngs), nnx.BatchNorm(8, rngs=rngs), MLP(rngs)

    def __call__(self, x):
        return self.last(self.norm(self.first(x)))


def test_more_rounds_are_refused_with_the_line():
    step = ash.parallelize(dp(2), DP, FOUR)(train_step)
    with pytest.raises(ash.CouplingError, match=r"test_microbatch.py:\d+.*BatchNorm 'norm'"):
        step(*state_maker(Normalised)(), regression_batch())


@pytest.mark.parametrize(
    "over_time",
    [ash.Microbatch(4, coupling="local"), ash.Pipeline("pp", microbatches=4, coupling="local")],
)
def test_local_coupling_averages_each_microbatchs_own_step(over_time):
    batch, make_state = regression_batch(), state_maker(Normalised, optax.sgd(0.1))
    apart = [make_state() for _ in range(4)]
    single = nnx.jit(train_step)
    losses = [
        single(*state, {k: v[4 * i : 4 * i + 4] for k, v in batch.items()})
        for i, state in enumerate(apart)
    ]
    model, optimizer = make_state()
    loss = ash.parallelize(ash.make_mesh({"pp": 2}), over_time)(train_step)(model, optimizer, batch)
    assert_same(loss, jnp.mean(jnp.stack(losses)))
    assert_same(
        nnx.state(model), jax.tree.map(lambda *xs: sum(xs) / 4, *(nnx.state(m) for m, _ in apart))
    )


def test_narrow_sums_accumulate_in_float32():
    step = ash.parallelize(dp(1), ash.Microbatch(512))(lambda w, x: w * (x.T @ x))
    assert step(jnp.ones((), jnp.bfloat16), jnp.ones((512, 1), jnp.bfloat16)) == 512


def test_a_callback_still_runs_once_on_the_whole_batch():
    seen = []
    ash.parallelize(dp(2), DP, FOUR)(lambda w, x: jax.debug.callback(seen.append, x @ w))(W, X)
    jax.effects_barrier()
    assert_same(seen, [X @ W])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [ash.Microbatch(0)], "1 or more"),
        (lambda: [ash.Microbatch(2, coupling="approximate")], "coupling"),
        (lambda: [FOUR, ash.Pipeline("dp")], "only one"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ash.ShardingError, match=message):
        ash.parallelize(dp(2), *make())(lambda w, x: x @ w)(W, X)
