"""The user's own shard_map, in micro-batches and pipelines."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autoshard as ash
from tests.support import (
    DP,
    assert_same,
    check_on,
    compiled_traffic,
    has_two_passes,
    normal,
    over_time,
    plan_on,
    sgd,
    shaped,
)

X, WEIGHTS = normal(12, 8), [normal(8, 8, seed=i) / 3 for i in range(3)]
SHAPE = {"pp": 3, "dp": 2}


def layer(w, x):
    return jnp.sin(x @ w)


def on_rows(function, **options):
    return jax.shard_map(function, in_specs=(P(), P("dp")), out_specs=P("dp"), **options)


def loss_of(layer):
    def loss(weights, x):
        for w in weights:
            x = layer(w, x)
        return (x**2).mean()

    return loss


def run(strategies, step, shape=SHAPE):
    parallel = ash.parallelize(ash.make_mesh(shape), *strategies)(step)
    return parallel(WEIGHTS, X), parallel.plan(WEIGHTS, X)


@over_time
@pytest.mark.parametrize("check_vma", [True, False])
def test_a_shard_map_in_each_layer(check_vma, strategy):
    result, plan = run([DP, strategy], sgd(loss_of(on_rows(layer, check_vma=check_vma))))
    assert_same(result, sgd(loss_of(layer))(WEIGHTS, X))
    assert not has_two_passes(plan)


@over_time
def test_an_argmax_beside_it(strategy):
    def step_with(layer):
        return lambda weights, x: (sgd(loss_of(layer))(weights, x), (x.argmax(1) == 3).mean())

    result, _ = run([DP, strategy], step_with(on_rows(layer)))
    assert_same(result, jax.jit(step_with(layer))(WEIGHTS, X))


def test_a_pipeline_cuts_inside_one_around_the_whole_model():
    def local(weights, x):
        return lax.pmean(loss_of(layer)(weights, x), "dp")

    loss = jax.shard_map(local, in_specs=(P(), P("dp")), out_specs=P(), check_vma=False)
    result, plan = run([ash.FSDP("dp"), ash.Pipeline("pp", microbatches=2)], sgd(loss))
    assert_same(result, sgd(loss_of(layer))(WEIGHTS, X))
    assert [len(stage.parameters) for stage in plan.pipeline.stages] == [1, 1, 1]


def test_microbatches_shrink_what_it_holds():
    step, args = sgd(loss_of(on_rows(layer))), (WEIGHTS, shaped(65536, 8))
    whole, cut = (
        plan_on({"dp": 2}, strategies, step, *args).compile()[0].memory_analysis()
        for strategies in ([DP], [DP, ash.Microbatch(16)])
    )
    assert cut.temp_size_in_bytes < whole.temp_size_in_bytes / 8


def test_each_devices_own_statistics_stay_its_own():
    def centred(w, x):
        return layer(w, x - x.mean(0))

    def step(weights, x):
        return on_rows(centred)(weights[0], x)

    result, _ = run([DP, ash.Microbatch(3)], step)
    assert_same(result, np.concatenate([centred(WEIGHTS[0], half) for half in np.split(X, 2)]))


def test_the_axes_that_it_leaves_open_pass_through():
    def product(w, x):
        return lax.psum(x @ w, "tp")

    mapped = jax.shard_map(
        product, in_specs=(P("tp"), P(None, "tp")), out_specs=P(), axis_names={"tp"}
    )
    result, plan = run([DP], sgd(loss_of(mapped)), {"dp": 2, "tp": 2})
    assert_same(result, sgd(loss_of(lambda w, x: x @ w))(WEIGHTS, X))
    assert not any(c.kind == "all-gather" and "dp" in c.axes for c in plan.collectives)


def test_fsdp_finds_the_weights_behind_it():
    def step(weights, x):
        return sgd(loss_of(lambda w, x: on_rows(lambda _, h: jnp.sin(h))(0.0, x @ w)))(weights, x)

    result, plan = run([ash.FSDP("dp")], step, {"dp": 2})
    assert_same(result, sgd(loss_of(layer))(WEIGHTS, X))
    assert all(plan.placements[f"weights.{i}"].spec == P("dp", None) for i in range(3))
    assert compiled_traffic(plan)["all-reduce"].sent < 16


@pytest.mark.parametrize(
    ("mapped", "message"),
    [
        (jax.shard_map(layer, in_specs=(P(), P("pp")), out_specs=P("pp")), "splits an array"),
        (on_rows(lambda w, x: x @ w * lax.axis_index("pp"), check_vma=False), "has axis_index"),
    ],
)
def test_one_that_tells_the_stages_apart_is_refused(mapped, message):
    with pytest.raises(ash.ShardingError, match=rf"test_shard_maps.py:\d+.*{message} over 'pp'"):
        run([DP, ash.Pipeline("pp", microbatches=2)], sgd(loss_of(mapped)))


def test_one_that_mixes_rows_in_each_layer_is_named():
    mixing = on_rows(lambda w, x: jnp.cumsum(layer(w, x), 0))
    with pytest.raises(ash.CouplingError, match=r"test_shard_maps.py:\d+: cumsum needs the whole"):
        run([DP, ash.Microbatch(2)], sgd(loss_of(mixing)))


def test_one_with_a_callback_makes_it_on_each_device():
    shapes = []

    def logged(w, x):
        jax.debug.callback(lambda x: shapes.append(x.shape), x)
        return layer(w, x)

    mapped = on_rows(logged, mesh=ash.make_mesh({"dp": 2}))
    check_on({"dp": 2}, [DP, ash.Microbatch(2)], lambda w, x: mapped(w, x), WEIGHTS[0], X)
    jax.effects_barrier()
    assert shapes == [(6, 8)] * 4  # Twice by the step, and twice by its reference.


@pytest.mark.parametrize("mesh_kind", ["partly manual", "explicit"])
def test_a_scatter_brings_no_trace_of_the_whole_mesh_into_a_stage(mesh_kind):
    def shuffled(w, x):
        return layer(w, x)[:, np.array([1, 1, 0, 3, 2, 7, 7, 5])]

    mesh, mapped = ash.make_mesh(SHAPE), on_rows(shuffled, axis_names={"dp"})
    if mesh_kind == "explicit":
        mesh, mapped = jax.make_mesh((3, 2), ("pp", "dp")), shuffled
    with jax.set_mesh(mesh):
        step = ash.parallelize(mesh, DP, ash.Pipeline("pp", microbatches=2))(sgd(loss_of(mapped)))
        result = jax.device_get(step(WEIGHTS, X))
    assert_same(result, sgd(loss_of(shuffled))(WEIGHTS, X))
