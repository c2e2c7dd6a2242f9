"""The decorator's arguments, and what it refuses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import autoshard as ash
from tests.support import (
    DP,
    MEGATRON,
    MLP,
    assert_same,
    check,
    dp2_tp4,
    dp8,
    normal,
    regression_batch,
    squared_error,
    state_maker,
    train_step,
)

W, X = normal(8, 8), normal(16, 8)


def project(w, x):
    return jnp.tanh(x @ w)


def test_each_signature_is_traced_once():
    traces = []

    @ash.parallelize(dp8(), DP, static_argnames="power")
    def step(w, x, power=1):
        traces.append(power)
        return project(w, x).sum() ** power

    for _ in range(2):
        assert_same(step(W, X), project(W, X).sum())
        assert_same(step(W, X[:8]), project(W, X[:8]).sum())
        assert_same(step(W, X, 2), project(W, X).sum() ** 2)
        assert_same(step(W, x=X, power=3), project(W, X).sum() ** 3)
    assert traces == [1, 1, 2, 3]


def test_python_scalars_keep_their_types_and_one_program():
    traces = []

    @ash.parallelize(dp8(), DP)
    def step(state, batch):
        traces.append(1)
        return {"count": state["count"] + 1, "total": state["total"] + batch.sum()}

    state = {"count": 0, "total": np.float32(0)}
    for _ in range(3):
        state = step(state, X)
    assert state["count"] == 3
    assert len(traces) == 1


def test_only_what_is_asked_for_is_donated():
    def update(params, frozen, batch):
        return {"w": params["w"] + project(frozen, batch).sum()}

    keeping = ash.parallelize(dp8(), DP)(update)
    donating = ash.parallelize(dp8(), DP, donate_argnames="params")(update)
    original = jnp.asarray(W)
    first = donating({"w": original}, original, X)
    second = keeping(first, original, X)
    assert not first["w"].is_deleted()
    donating(second, original, X)
    assert second["w"].is_deleted()
    assert not original.is_deleted()


@pytest.mark.parametrize("lowering", ["shard_map", "jit"])
@pytest.mark.parametrize("ambient", [False, True])
def test_a_mesh_with_explicit_axes(lowering, ambient):
    mesh = jax.make_mesh((2, 4), ("dp", "tp"))
    step = ash.parallelize(mesh, DP, ash.Place({"w": P(None, "tp")}), lowering=lowering)(project)
    expected = project(W, X)
    with jax.set_mesh(mesh if ambient else None):
        result = step(W, X)
    assert result.sharding == jax.NamedSharding(mesh, P("dp", "tp"))
    assert_same(result, expected)


def test_arguments_placed_elsewhere_are_moved():
    other = jax.NamedSharding(ash.make_mesh({"x": 4}), P(None, "x"))
    step = ash.parallelize(dp8(), DP)(project)
    assert_same(step(jax.device_put(W, jax.devices()[5]), jax.device_put(X, other)), project(W, X))


def test_several_batch_axes_and_axes_of_one_device():
    mesh = ash.make_mesh({"inner": 2, "tp": 1, "spare": 2, "outer": -1})
    strategies = ash.DataParallel(("outer", "inner")), ash.TensorParallel("tp", column="w")
    plan = check(jax.grad(lambda w, x: project(w, x).sum()), W, X, mesh=mesh, strategies=strategies)
    assert plan.placements["x"].spec == P(("outer", "inner"), None)
    assert [c.axes for c in plan.collectives] == [("inner", "outer")]


def test_jitted_functions_partials_and_methods():
    class Scaled(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(W)

        @ash.parallelize(dp8(), DP)
        def apply(self, x):
            return project(self.w[...], x)

    expected = project(W, X)
    assert_same(ash.parallelize(dp8(), DP)(jax.jit(project))(W, X), expected)
    assert_same(ash.parallelize(dp8(), DP)(functools.partial(project, W))(X), expected)
    assert_same(Scaled().apply(X), expected)
    assert Scaled().apply.plan(X).batch == ("x",)
    model, batch = MLP(nnx.Rngs(0)), regression_batch()
    step = ash.parallelize(dp2_tp4(), DP, MEGATRON)(nnx.jit(squared_error))
    assert_same(step(model, batch), squared_error(MLP(nnx.Rngs(0)), batch))


@pytest.mark.parametrize(
    ("strategies", "options", "message"),
    [
        ([ash.DataParallel("pd")], {}, "axis 'pd'.*only"),
        ([ash.Place({"up.kernel": P("model")})], {}, "axis 'model'"),
        ([DP, ash.TensorParallel("dp", column="up")], {}, "two conflicting roles"),
        ([ash.TensorParallel("tp", column="upp")], {}, "matches nothing.*Did you mean 'up'"),
        ([ash.TensorParallel("tp", column="u")], {}, "matches nothing"),
        ([ash.TensorParallel("tp", column="u*")], {}, "whole segment"),
        ([ash.TensorParallel("tp", column="up.bias")], {}, "no weight matrix"),
        (
            [ash.TensorParallel("tp", column="up", row="up")],
            {},
            "Conflicting annotations on model.up.kernel",
        ),
        ([MEGATRON, ash.Place({"up.kernel": P()})], {}, "Conflicting annotations"),
        ([ash.Place({"up.bias": P(None, "tp")})], {}, "2 dimensions.*model.up.bias"),
        ([ash.Place({"up.kernel": {"tp": ash.Shard(2)}})], {}, "dimension 2"),
        ([ash.Place({"up.kernel": P("tp", "tp")})], {}, "twice"),
        ([ash.Place(outputs={"upp": P()})], {}, "no module.*'up'"),
        ([DP], {"batch": "bach"}, "matches no array.*'batch'"),
        ([DP], {"lowering": "pjit"}, "lowering"),
        ([DP], {"static_argnames": "modle"}, "Did you mean 'model'"),
        ([DP], {"like": train_step}, "like="),
        ([[DP]], {}, "not a strategy"),
    ],
)
def test_bad_input_is_refused_with_nothing_donated(strategies, options, message):
    model, optimizer = state_maker()()
    with pytest.raises(ash.ShardingError, match=message):
        step = ash.parallelize(dp2_tp4(), *strategies, donate_argnums=(0, 1), **options)
        step(train_step)(model, optimizer, regression_batch())
    assert not model.up.kernel[...].is_deleted()


def test_a_placed_argument_must_divide():
    with pytest.raises(ash.ShardingError, match=r"imension 0 of x has.*17.*'dp'.*Pad it to 24"):
        ash.parallelize(dp8(), ash.Place({"x": P("dp")}))(project)(W, normal(17, 8))


def test_arguments_that_are_not_arrays():
    step = ash.parallelize(dp8(), DP)(lambda mode, batch: batch)
    with pytest.raises(ash.ShardingError, match="static_argnums"):
        step(np.array(["train"]), X)
    with pytest.raises(ash.ShardingError, match="only a shape"):
        step(1, jax.ShapeDtypeStruct((8,), np.float32))
    with pytest.raises(ash.ShardingError, match="not hashable"):
        ash.parallelize(dp8(), DP, static_argnums=0)(lambda mode, batch: batch)([1], X)


def test_a_returned_input_survives_the_donation_of_the_original():
    snapshot = ash.parallelize(dp8(), DP)(lambda params, batch: params)
    update = ash.parallelize(dp8(), DP, donate_argnums=0)(lambda p, batch: {"w": p["w"] + 1})
    params = update({"w": W}, X)
    best = snapshot(params, X)
    update(params, X)
    assert_same(best, {"w": W + 1})


def test_a_jitted_steps_static_arguments_and_disabled_jit():
    repeated = jax.jit(lambda n, x: jnp.tile(x, (1, n)), static_argnames="n")
    with jax.disable_jit():
        assert_same(ash.parallelize(dp8(), DP)(repeated)(2, X), np.tile(X, (1, 2)))


def test_an_output_is_carried_to_the_argument_that_it_updates():
    def distil(teacher, student, batch):
        error = jax.grad(lambda s: ((batch @ s["w"] - batch @ teacher["w"]) ** 2).mean())(student)
        return {"w": student["w"] - error["w"]}

    placed = ash.Place({"teacher": P(), "student": P(None, "tp")})
    step = ash.parallelize(dp2_tp4(), DP, placed)(distil)
    assert step({"w": W}, {"w": W / 2}, X)["w"].sharding.spec == P(None, "tp")
