"""What a few annotations lead to, read from placed arrays and compiled programs."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autoshard as ash
from tests.support import (
    DP,
    MEGATRON,
    Stack,
    assert_plan_is_true,
    check,
    check_training,
    compiled_traffic,
    dp2_tp4,
    dp8,
    integers,
    largest_buffer,
    normal,
    state_maker,
)


@pytest.mark.parametrize(
    "strategy",
    [
        MEGATRON,
        ash.TensorParallel("tp", column="up"),
        ash.TensorParallel("tp", row="model.down"),
        ash.Place({"up": P(None, "tp"), "down": P("tp", None)}),
        ash.Place({"up.bias": {"tp": ash.Shard(0)}}),
        ash.Place(outputs={"up": {"tp": ash.Shard(-1)}}),
    ],
)
def test_one_annotation_places_a_whole_mlp(strategy):
    decorator = ash.parallelize(dp2_tp4(), DP, strategy)
    step, (model, optimizer, batch) = check_training(
        decorator, state_maker(tx=optax.adam(0.01, eps=1e-3))
    )
    adam = optimizer.opt_state[0]
    expected = {
        ("up", "kernel"): P(None, "tp"),
        ("up", "bias"): P("tp"),
        ("down", "kernel"): P("tp", None),
        ("down", "bias"): P(),
    }
    for (layer, name), spec in expected.items():
        for variable in (
            getattr(getattr(model, layer), name),
            adam.mu[layer][name],
            adam.nu[layer][name],
        ):
            assert variable[...].sharding.spec == spec
    assert adam.count[...].sharding.is_fully_replicated
    assert set(compiled_traffic(step.plan(model, optimizer, batch))) == {"all-reduce"}


@pytest.mark.parametrize(
    "tx",
    [
        optax.adafactor(0.01, min_dim_size_to_factor=4),
        optax.contrib.muon(0.01, eps=1e-3),
        optax.MultiSteps(optax.lamb(0.01, eps=1e-3), 2),
        optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1)), 3),
    ],
    ids=["adafactor", "muon", "accumulated lamb", "finite check"],
)
def test_optax_chains(tx):
    check_training(ash.parallelize(dp2_tp4(), DP, MEGATRON, strict=True), state_maker(tx=tx))


def test_weights_stored_on_the_batch_axis_come_to_the_examples():
    decorator = ash.parallelize(dp8(), DP, ash.Place({"**.kernel": P("dp")}))
    step, args = check_training(decorator, state_maker(Stack))
    traffic = compiled_traffic(step.plan(*args))
    assert traffic["all-gather"].count == traffic["reduce-scatter"].count == 4
    assert "all-to-all" not in traffic


def test_cross_entropy_gathers_no_logits():
    def loss(table, batch):
        logits = jnp.tanh(table[batch["tokens"]]) @ table.T
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
        return losses.mean(), logits.argmax(-1)

    batch = {"tokens": integers(512, 4, 16), "labels": integers(511, 4, 16)}
    strategies = DP, ash.TensorParallel("tp", vocab="table")
    plan = check(jax.grad(loss, has_aux=True), normal(512, 8) / 3, batch, strategies=strategies)
    assert set(compiled_traffic(plan)) == {"all-reduce"}
    assert largest_buffer(plan.compile()[0]) <= 4 * 16 * 512 // 8
    assert_plan_is_true(plan)


def test_uneven_label_counts():
    def loss(w, x, kept):
        return jnp.sum((x @ w) ** 2 * kept) / kept.sum()

    kept = jnp.arange(8) < jnp.array([[1], [7]])
    check(jax.value_and_grad(loss), normal(4), normal(2, 8, 4), kept, mesh=ash.make_mesh({"dp": 2}))


def test_indexing_each_rows_own_element_sends_nothing():
    pick = jax.grad(lambda x, i: (x[jnp.arange(16), i] ** 2).sum())
    assert not compiled_traffic(check(pick, normal(16, 4), integers(4, 16), batch=("x", "i")))


def test_work_stays_split_after_rows_are_joined():
    def paired(w, batch):
        return jnp.tanh(jnp.concatenate([batch["chosen"], batch["rejected"]]) @ w).sum()

    plan = check(
        jax.grad(paired),
        normal(4, 512),
        {"chosen": normal(16, 4), "rejected": normal(16, 4, seed=1)},
        mesh=dp8(),
    )
    assert largest_buffer(plan.compile()[0]) <= 32 * 512 // 8


def test_the_users_own_accumulation_reduces_once():
    def accumulate(w, batch):
        def add(total, rows):
            return total + jax.grad(lambda w: jnp.tanh(rows @ w).sum())(w), None

        return lax.scan(add, jnp.ones_like(w), batch.reshape(4, 8, 4))[0]

    plan = check(accumulate, normal(4, 64), normal(32, 4), mesh=dp8())
    assert compiled_traffic(plan)["all-reduce"].count == 1
    assert_plan_is_true(plan)


def test_parallel_branches_share_one_reduction():
    def block(params, x):
        return (
            x
            + jnp.tanh(x @ params["a"]) @ params["a"].T
            + jnp.tanh(x @ params["b"]) @ params["b"].T / 2
        )

    params = {"a": normal(8, 16), "b": normal(8, 16, seed=1)}
    plan = check(
        block, params, normal(4, 8), strategies=(DP, ash.TensorParallel("tp", column=["a", "b"]))
    )
    assert compiled_traffic(plan)["all-reduce"].bytes == 2 * 8 * 4


def test_a_contrastive_loss():
    def loss(params, batch):
        logits = (batch["a"] @ params["u"]) @ (batch["b"] @ params["v"]).T / 8
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(16)).mean()

    batch = {"a": normal(16, 4), "b": normal(16, 4, seed=1)}
    plan = check(jax.grad(loss), {"u": normal(4, 8), "v": normal(4, 8, seed=1)}, batch, mesh=dp8())
    assert all(plan.placements[f"params.{name}"].is_fully_replicated for name in "uv")
    assert_plan_is_true(plan)


@pytest.mark.parametrize(
    ("shape", "apply", "spec"),
    [
        ((16, 8), lambda w, x: x @ w.T, P("tp", None)),
        (
            (8, 4, 4, 2),
            lambda w, x: jnp.prod(
                jnp.stack(jnp.unstack(jnp.einsum("bi,ithd->bthd", x, w), axis=1)), 0
            ),
            P(None, None, "tp", None),
        ),
        (
            (4, 8, 8),
            lambda w, x: jnp.einsum("ebi,eio->ebo", jnp.stack([x] * 4), w.astype(x.dtype)),
            P(None, None, "tp"),
        ),
    ],
    ids=["transposed", "fused heads", "experts"],
)
def test_output_features_are_found_from_the_product(shape, apply, spec):
    plan = check(
        apply, normal(*shape), normal(4, 8), strategies=(DP, ash.TensorParallel("tp", column="w"))
    )
    assert plan.placements["w"].spec == spec


def test_a_weight_cast_in_a_loop_is_reduced_once():
    def loss(w, xs):
        def advance(h, x):
            return jnp.tanh(h @ w.astype(h.dtype) + x), None

        return lax.scan(advance, xs[:, 0], xs.swapaxes(0, 1))[0].astype(w.dtype).sum()

    step = ash.parallelize(dp8(), DP)(jax.grad(loss))
    plan = step.plan(normal(16, 16), normal(8, 20, 16).astype(jnp.bfloat16))
    assert compiled_traffic(plan)["all-reduce"].count == 1


@pytest.mark.parametrize(
    "rows",
    [
        lambda batch: batch.swapaxes(0, 1).reshape(-1, 4),
        lambda batch: jax.random.normal(jax.random.key(0), (16, 5, 4)),
    ],
    ids=["time-major", "noise"],
)
def test_rows_that_are_not_the_batchs_own_are_split_too(rows):
    gradient = jax.grad(lambda w, batch: jnp.tanh(rows(batch) @ w).mean())
    plan = check(gradient, normal(4, 512), normal(16, 5, 4), mesh=dp8())
    assert largest_buffer(plan.compile()[0]) <= 80 * 512 // 8


def test_features_are_found_when_the_forward_product_is_dead():
    gradient = jax.grad(lambda p, x: (jnp.tanh(x @ p["up"]) @ p["down"]).sum())
    params = {"up": normal(8, 16), "down": normal(16, 8)}
    plan = check(gradient, params, normal(4, 8), strategies=(DP, MEGATRON))
    assert plan.placements["p.down"].spec == P("tp", None)
