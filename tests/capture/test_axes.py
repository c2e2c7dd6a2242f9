"""Axes that a model names: those left from pmap, those that the mesh lacks, and Explicit ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax
from jax.sharding import PartitionSpec as P

import autoshard as ash
from tests.support import DP, assert_same, dp8, normal, sgd

X, W = normal(8, 8), normal(8, 8, seed=1)


def on_one_device(step, name, *args):
    """What pmap gives, if it has one device."""
    result = jax.pmap(step, name, devices=jax.devices()[:1])(*jax.tree.map(lambda x: x[None], args))
    return jax.tree.map(lambda x: x[0], result)


@pytest.mark.parametrize("name", ["batch", "dp"])
def test_a_step_written_for_pmap(name):
    norm = linen.BatchNorm(use_running_average=False, axis_name=name)

    def step(params, batch):
        def loss(params):
            return jnp.sin(norm.apply({"params": params}, batch @ W, mutable=True)[0]).mean()

        return lax.pmean(jax.value_and_grad(loss)(params), name), lax.pmax(batch.max(), name)

    params = {"scale": normal(8), "bias": normal(8, seed=1)}
    parallel = ash.parallelize(dp8(), DP, axis_name=name)(step)
    assert_same(parallel(params, X), on_one_device(step, name, params, X))
    assert parallel.plan(params, X).notes == ()


def test_collectives_that_counted_devices_are_noted():
    def step(batch):
        return (
            lax.psum(batch.sum(), "i") + lax.axis_index("i"),
            lax.all_gather(batch, "i"),
            lax.all_gather(batch, "i", tiled=True),
            lax.psum_scatter(batch[None], "i"),
            lax.all_to_all(batch[None], "i", 0, 1),
            lax.ppermute(batch, "i", [(0, 0)]),
        )

    parallel = ash.parallelize(dp8(), DP, axis_name=("i", "j"))(step)
    assert_same(parallel(X), on_one_device(step, "i", X))
    notes = parallel.plan(X).notes
    assert {"psum", "axis_index", "all_gather"} <= {note.split()[0] for note in notes}
    assert all("test_axes.py" in note for note in notes)


def test_such_a_step_under_grad():
    loss = ash.parallelize(dp8(), DP, axis_name="i")(
        lambda w, x: lax.pmean(jnp.sin(x @ w).mean(), "i")
    )
    assert_same(jax.grad(loss)(W, X), jax.grad(lambda w: jnp.sin(X @ w).mean())(W))


@pytest.mark.parametrize(
    "annotate",
    [
        lambda h: lax.with_sharding_constraint(h, P("dp", "tp")),
        lambda h: lax.with_sharding_constraint(h, P(("dp", "xp"), "tp")),
        lambda h: jax.device_put(
            h, jax.NamedSharding(ash.make_mesh({"dp": 4, "tp": 2}), P("dp", "tp"))
        ),
        jax.shard_map(lambda h: lax.psum(h, "tp"), in_specs=P("dp", "tp"), out_specs=P("dp")),
    ],
)
def test_a_constraints_absent_axis_is_ignored(annotate):
    parallel = ash.parallelize(dp8(), DP)(sgd(lambda w, x: jnp.sin(annotate(x @ w)).sum()))
    assert_same(parallel(W, X), sgd(lambda w, x: jnp.sin(x @ w).sum())(W, X))
    plan = parallel.plan(W, X)
    assert any("'tp' is ignored" in note and "test_axes.py" in note for note in plan.notes)
    assert {collective.kind for collective in plan.collectives} == {"all-reduce"}


def test_metadatas_absent_axis_is_ignored():
    def make_state():
        initial = nnx.with_partitioning(nnx.initializers.normal(), ("tp", "dp"))
        return (nnx.Linear(8, 8, kernel_init=initial, rngs=nnx.Rngs(0)),)

    step = ash.parallelize(dp8(), ash.FSDP("dp"))(lambda model, batch: model(batch))
    (model,) = step.init(make_state, X)
    assert_same(step(model, X), X @ np.asarray(model.kernel[...]))
    assert model.kernel[...].sharding.spec == P(None, "dp")
    assert any("metadata of model.kernel" in note for note in step.plan(model, X).notes)


@pytest.mark.parametrize("is_nested", [False, True], ids=["grad inside", "grad around"])
@pytest.mark.parametrize("spec", [P("tp", "dp"), P()], ids=["split", "whole"])
def test_an_embeddings_gradient_on_an_explicit_mesh(is_nested, spec):
    def loss(table, tokens):
        return (table.at[tokens].get(out_sharding=P("dp", None, "tp")) ** 2).mean()

    mesh = jax.make_mesh((2, 4), ("dp", "tp"), axis_types=(jax.sharding.AxisType.Explicit,) * 2)
    parallel = ash.parallelize(mesh, ash.FSDP("dp"))
    with jax.set_mesh(mesh):
        table = jax.device_put(normal(64, 32), spec)
        tokens = jax.device_put(np.arange(32, dtype=np.int32).reshape(8, 4), P("dp"))
        gradient = jax.grad(parallel(loss)) if is_nested else parallel(jax.grad(loss))
        assert_same(gradient(table, tokens), jax.jit(jax.grad(loss))(table, tokens))


def test_search_takes_the_name_too():
    step = functools.partial(lambda name, w, x: lax.pmean(jnp.sin(x @ w).mean(), name), "i")
    assert ash.search(step, W, X, devices=jax.devices()[:2], axis_name="i")[0].mesh.size == 2
