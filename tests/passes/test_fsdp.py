"""FSDP against one device, and its collectives and memory as compiled."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec as P

import autoshard as ash
from autoshard.passes.schedule.buckets import SMALL_LEAF_BYTES, fusion_limit
from tests.support import (
    DP,
    MEGATRON,
    MLP,
    Stack,
    assert_plan_is_true,
    assert_same,
    check,
    check_training,
    compiled_traffic,
    dp2_tp4,
    dp8,
    integers,
    normal,
    regression_batch,
    squared_error,
    state_maker,
    train_step,
)

FSDP = ash.FSDP("dp")
BLOCK_BYTES = 4 * (8 * 32 + 32 + 32 * 8 + 8)


def plan_of(*strategies, model=Stack, layers=4, dim=8, hidden=32, rows=16, mesh=None):
    state = nnx.eval_shape(state_maker(model, layers=layers, dim=dim, hidden=hidden))
    step = ash.parallelize(mesh or dp8(), *strategies, donate_argnums=(0, 1))(train_step)
    return step.plan(*state, regression_batch(rows, dim))


def temporary_bytes(plan):
    return plan.compile()[0].memory_analysis().temp_size_in_bytes


class Recomputed(Stack):
    def __call__(self, x):
        for block in self.blocks:
            x = nnx.remat(MLP.__call__)(block, x)
        return x


class Scanned(nnx.Module):
    def __init__(self, rngs, layers=8, **sizes):
        self.blocks = nnx.vmap(lambda rngs: MLP(rngs, **sizes))(rngs.fork(split=layers))

    def __call__(self, x):
        return nnx.scan(lambda x, layer: layer(x) / 2, out_axes=nnx.Carry)(x, self.blocks)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_each_stage_shards_what_it_should(stage):
    decorator = ash.parallelize(dp8(), ash.FSDP("dp", stage=stage), donate_argnums=(0, 1))
    step, (model, optimizer, batch) = check_training(decorator, state_maker(Stack))
    assert optimizer.opt_state[0].trace["blocks"][1]["up"]["kernel"][...].sharding.spec == P(
        "dp", None
    )
    assert model.blocks[1].up.kernel[...].sharding.is_fully_replicated == (stage < 3)
    traffic = compiled_traffic(step.plan(model, optimizer, batch))
    assert traffic["reduce-scatter"].sent == 2 * BLOCK_BYTES * 7 // 8
    assert traffic["all-reduce"].bytes == 4
    assert stage == 3 or traffic["all-gather"].bytes == 2 * BLOCK_BYTES


@pytest.mark.parametrize("model", [Stack, Recomputed])
@pytest.mark.parametrize("prefetch", [0, 2])
def test_every_unit_but_the_last_is_gathered_twice(model, prefetch):
    plan = plan_of(ash.FSDP("dp", fuse=True, prefetch=prefetch), model=model)
    traffic = compiled_traffic(plan)
    assert (traffic["all-gather"].count, traffic["reduce-scatter"].count) == (4 + 3, 4)
    assert_plan_is_true(plan)


@pytest.mark.parametrize("model", [Stack, Recomputed])
def test_kept_weights_are_gathered_once(model):
    plan = plan_of(ash.FSDP("dp", reshard_after_forward=False, fuse=False), model=model)
    gathers = compiled_traffic(plan)["all-gather"]
    assert (gathers.count, gathers.bytes) == (4 * 4, 4 * BLOCK_BYTES)


@pytest.mark.parametrize("model", [Stack, Recomputed, Scanned])
def test_memory_does_not_grow_by_the_layers_weights(model):
    sizes, layer_bytes = {"dim": 256, "hidden": 512, "rows": 8}, 4 * 2 * 256 * 512
    few, many = (temporary_bytes(plan_of(FSDP, model=model, layers=n, **sizes)) for n in (4, 8))
    assert many - few < layer_bytes


def test_prefetch_bounds_the_units_that_are_whole():
    sizes, layer_bytes = {"dim": 256, "hidden": 512, "rows": 8, "layers": 8}, 4 * 2 * 256 * 512
    for prefetch in (0, 2):
        # Beside the gathered units: one unit's whole gradients, and every unit's shard of them.
        assert (
            temporary_bytes(plan_of(ash.FSDP("dp", prefetch=prefetch), **sizes))
            < (prefetch + 3.5) * layer_bytes
        )


def test_scanned_layers_are_gathered_inside_the_loop():
    step, args = check_training(ash.parallelize(dp8(), FSDP), state_maker(Scanned))
    plan = step.plan(*args)
    assert plan.placements["model.blocks.up.kernel"].spec == P(None, "dp", None)
    moves = [c for c in plan.collectives if c.kind != "all-reduce"]
    assert [(c.kind, c.count) for c in moves] == [("all-gather", 8)] * 2 + [("reduce-scatter", 8)]
    assert_plan_is_true(plan)


def test_hybrid_sharding_reduces_the_shard_across_replicas():
    mesh = ash.make_mesh({"a": 2, "dp": 2, "b": 2})
    strategies = ash.FSDP(("b", "a"), fuse=True), DP
    step, args = check_training(ash.parallelize(mesh, *strategies), state_maker(Stack))
    plan = step.plan(*args)
    assert plan.placements["model.blocks.0.up.kernel"].spec == P(("b", "a"), None)
    assert compiled_traffic(plan)["all-reduce"].bytes == 2 * BLOCK_BYTES // 4 + 4


def test_with_tensor_parallelism_it_takes_a_free_dimension():
    step, args = check_training(ash.parallelize(dp2_tp4(), MEGATRON, FSDP), state_maker())
    placements = step.plan(*args).placements
    assert placements["model.up.kernel"].spec == P("dp", "tp")
    assert placements["model.down.kernel"].spec == P("tp", "dp")


def test_a_leaf_that_does_not_divide():
    def loss(params, x):
        return jnp.tanh(x @ params["odd"] @ params["wide"]).mean()

    params = {"odd": normal(5, 3), "wide": normal(3, 16)}
    plan = check(jax.grad(loss), params, normal(8, 5), mesh=dp8(), strategies=[FSDP])
    assert plan.placements["params.wide"].spec == P(None, "dp")
    assert plan.placements["params.odd"].is_fully_replicated
    assert "params.odd stays replicated" in str(plan)


@pytest.mark.parametrize(
    ("units", "count"),
    [(MLP, 4), ("blocks.*", 4), ("blocks", 1), ([nnx.Linear], 8), (["blocks.0"], 7)],
)
def test_units_by_class_and_path(units, count):
    traffic = compiled_traffic(plan_of(ash.FSDP("dp", units=units, fuse=True)))
    assert traffic["reduce-scatter"].count == count


def test_linen_units_and_metadata():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            init = nn.with_partitioning(nn.initializers.normal(), (None, "tp"))
            return nn.Dense(8)(jnp.tanh(nn.Dense(16, kernel_init=init)(x)))

    net, x = nn.Sequential([Block(), Block(), Block()]), normal(4, 8)
    gradient = jax.grad(lambda variables, x: net.apply(variables, x).sum())
    strategies = [ash.FSDP("dp", units=Block, fuse=True)]
    plan = check(gradient, net.init(jax.random.key(0), x), x, strategies=strategies)
    assert plan.placements["variables.params.layers_0.Dense_1.kernel"].spec == P("dp", "tp")
    assert compiled_traffic(plan)["reduce-scatter"].count == 3


def test_stacked_experts_are_a_unit_of_their_own():
    def loss(layers, x):
        for layer in layers:
            x = (
                jnp.einsum(
                    "ebi,eio->ebo", jnp.stack([x @ layer["router"]] * 2), layer["experts"]
                ).sum(0)
                / 8
            )
        return x.sum()

    layers = [
        {"router": normal(8, 8, seed=i), "experts": normal(2, 8, 8, seed=i)} for i in range(2)
    ]
    plan = check(
        jax.grad(loss), layers, normal(8, 8), mesh=dp8(), strategies=[ash.FSDP("dp", fuse=True)]
    )
    assert compiled_traffic(plan)["reduce-scatter"].count == 4


def test_a_tied_weight_is_reduced_once_and_a_frozen_one_never():
    def loss(params, frozen, batch):
        return jnp.tanh(params["table"][batch] @ frozen["w"] @ params["table"].T / 8).mean()

    args = {"table": normal(32, 8)}, {"w": normal(8, 8)}, integers(32, 8, 4)
    plan = check(jax.grad(loss), *args, mesh=dp8(), strategies=[FSDP])
    assert plan.placements["frozen.w"].spec == P("dp", None)
    assert compiled_traffic(plan)["reduce-scatter"].bytes == 32 * 8 * 4 // 8


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(
            optax.clip_by_global_norm(0.1),
            optax.adamw(
                0.01,
                eps=1e-3,
                weight_decay=0.1,
                mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p),
            ),
        ),
        optax.adafactor(0.01, min_dim_size_to_factor=4, momentum=0.9),
        optax.contrib.muon(0.01, eps=1e-3),
        optax.apply_if_finite(optax.MultiSteps(optax.sgd(0.1), 2), 3),
    ],
    ids=["clipped and masked", "factored", "whole matrices", "conditional"],
)
def test_optax_chains(tx, stage):
    decorator = ash.parallelize(dp8(), ash.FSDP("dp", stage=stage))
    step, args = check_training(decorator, state_maker(Stack, tx=tx))
    slots = [x for x in jax.tree.leaves(nnx.state(args[1])) if x.ndim == 2]
    assert slots
    assert not any(slot.sharding.is_fully_replicated for slot in slots)
    assert_plan_is_true(step.plan(*args))


def test_hand_written_momentum_is_sharded_at_stage_one():
    def step(params, velocity, batch):
        grads = jax.grad(lambda p: jnp.tanh(batch @ p["w"]).mean())(params)
        velocity = {"w": 0.9 * velocity["w"] + grads["w"]}
        return {"w": params["w"] - velocity["w"]}, velocity

    args = {"w": normal(8, 8)}, {"w": normal(8, 8, seed=1)}, normal(16, 8)
    plan = check(step, *args, mesh=dp8(), strategies=[ash.FSDP("dp", stage=1)])
    assert plan.placements["params.w"].is_fully_replicated
    assert plan.placements["velocity.w"].spec == P("dp", None)


def rounded(w):
    return w + lax.stop_gradient(lax.reduce_precision(w, 8, 7) - w)


def descend(params, batch, prepare=lambda w: w):
    grads = jax.grad(lambda p: jnp.tanh(batch @ prepare(p["w"]) / 4).sum())(params)
    return {"w": params["w"] - 0.01 * grads["w"].astype(jnp.float32)}


@pytest.mark.parametrize("lowering", ["shard_map", "jit"])
def test_gather_dtype_rounds_what_the_model_sees_and_not_what_is_stored(lowering):
    params, batch = {"w": normal(16, 16)}, normal(8, 16)
    step = ash.parallelize(dp8(), ash.FSDP("dp", gather_dtype="bfloat16"), lowering=lowering)(
        descend
    )
    assert_same(step(params, batch), descend(params, batch, rounded))
    if lowering == "shard_map":
        assert compiled_traffic(step.plan(params, batch))["all-gather"].bytes == 16 * 16 * 2


def test_a_cast_in_the_model_moves_before_the_gather():
    def half(params, batch):
        return descend(params, batch.astype(jnp.bfloat16), lambda w: w.astype(jnp.bfloat16))

    plan = ash.parallelize(dp8(), FSDP)(half).plan({"w": normal(16, 16)}, normal(8, 16))
    assert compiled_traffic(plan)["all-gather"].bytes == 16 * 16 * 2


def test_reduce_dtype():
    params, batch = {"w": normal(16, 16)}, normal(8, 16)
    step = ash.parallelize(dp8(), ash.FSDP("dp", reduce_dtype=jnp.float16))(descend)
    error = jnp.abs(step(params, batch)["w"] - descend(params, batch)["w"]).max()
    assert 0 < error < 1e-4
    assert compiled_traffic(step.plan(params, batch))["reduce-scatter"].bytes == 2 * 16 * 2


def test_a_recurrent_cell_is_gathered_before_its_loop():
    def loss(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h @ w / 4 + x), None), xs[:, 0], xs.swapaxes(0, 1))[
            0
        ].sum()

    traffic = compiled_traffic(
        check(jax.grad(loss), normal(16, 16), normal(8, 6, 16), mesh=dp8(), strategies=[FSDP])
    )
    assert (traffic["all-gather"].count, traffic["reduce-scatter"].count) == (1, 1)


def test_two_updates_in_one_step():
    def twice(model, optimizer, batch):
        return train_step(model, optimizer, batch) + train_step(model, optimizer, batch)

    check_training(ash.parallelize(dp8(), ash.FSDP("dp", fuse=True)), state_maker(Stack), twice)


def test_an_evaluation_step_reads_the_shards():
    train = ash.parallelize(dp8(), ash.FSDP("dp", fuse=True))(train_step)
    evaluate = ash.parallelize(dp8(), DP, like=train)(squared_error)
    batch = regression_batch()
    model, _ = train.init(state_maker(Stack), batch)
    kernel = model.blocks[0].up.kernel[...]
    assert_same(evaluate(model, batch), squared_error(Stack(nnx.Rngs(0)), batch))
    assert model.blocks[0].up.kernel[...] is kernel
    assert compiled_traffic(evaluate.plan(model, batch))["all-gather"].count == 2


def test_automatic_fusion_follows_the_target():
    assert fusion_limit("auto", "tpu", 4) == fusion_limit("auto", "cpu", 1) == SMALL_LEAF_BYTES
    assert fusion_limit("auto", "cpu", 2) > 2**40
    traffic = compiled_traffic(plan_of(FSDP, layers=2, dim=256, hidden=512))
    assert traffic["reduce-scatter"].count == 2 * 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [ash.FSDP("dp", stage=4)], "1, 2 or 3"),
        (lambda: [ash.FSDP("dp", prefetch=-1)], "0 or more"),
        (lambda: [ash.FSDP("dp", fuse="yes")], "fuse"),
        (lambda: [ash.FSDP("dp", gather_dtype="int8")], "float dtype"),
        (lambda: [ash.FSDP("dp", units="block.*")], r"matches no parameter.*blocks\.\*"),
        (lambda: [ash.FSDP("dp", units=nnx.Conv)], "Conv matches no module.*MLP"),
        (lambda: [FSDP, DP], "two conflicting roles"),
        (lambda: [FSDP, ash.TensorParallel("dp", column="**.up")], "two conflicting roles"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ash.ShardingError, match=message):
        plan_of(*make())
