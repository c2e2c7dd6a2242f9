"""NNX arguments behave as under nnx.jit."""

import gc
import weakref

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import autoshard as ash
from tests.support import (
    DP,
    MEGATRON,
    MLP,
    Stack,
    assert_same,
    check_training,
    dp2_tp4,
    dp8,
    normal,
    regression_batch,
    squared_error,
    state_maker,
    train_step,
)

X = normal(16, 8)


class Noisy(nnx.Module):
    def __init__(self, rngs):
        self.mlp = MLP(rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.offset = jnp.arange(8.0)
        self.scale = 1.0

    def __call__(self, x):
        return self.scale * self.dropout(self.norm(self.mlp(x))) + self.offset


def forward(model, batch):
    return model(batch)


def test_statistics_and_random_streams_advance():
    check_training(
        ash.parallelize(dp2_tp4(), DP, MEGATRON, donate_argnums=(0, 1)), state_maker(Noisy)
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.eval(),
        lambda model: setattr(model, "scale", 3.0),
        lambda model: setattr(model, "offset", jnp.ones(8)),
        lambda model: setattr(model, "mlp", MLP(nnx.Rngs(1), hidden=16)),
        lambda model: setattr(model.mlp.up, "bias", nnx.Param(jnp.ones(32))),
        lambda model: model.mlp.up.kernel.set_value(jnp.ones((8, 32))),
        lambda model: model.mlp.up.kernel.set_metadata(on_get_value=lambda _, value: 2 * value),
    ],
)
def test_a_module_changed_between_calls(change):
    model, twin = Noisy(nnx.Rngs(0)), Noisy(nnx.Rngs(0))
    step = ash.parallelize(dp2_tp4(), DP, MEGATRON)(forward)
    for _ in range(2):
        assert_same(step(model, X), twin(X))
    change(model)
    change(twin)
    assert_same(step(model, X), twin(X))


def test_views_and_aliases_share_their_variables():
    def both(first, second, batch):
        assert first.mlp.up.kernel is second.mlp.up.kernel
        first.mlp.up.bias[...] += 1
        return first(batch) + second(batch)

    model, twin = Noisy(nnx.Rngs(0)), Noisy(nnx.Rngs(0))
    evaluating = {"deterministic": True, "use_running_average": True}
    result = ash.parallelize(dp2_tp4(), DP, MEGATRON)(both)(model, nnx.view(model, **evaluating), X)
    assert_same(result, nnx.jit(both)(twin, nnx.view(twin, **evaluating), X))
    assert_same(nnx.state(model), nnx.state(twin))


def test_variables_added_and_popped():
    @ash.parallelize(dp8(), DP)
    def record(model, batch):
        model.sow(nnx.Intermediate, "seen", model(batch))

    model = MLP(nnx.Rngs(0))
    expected = model(X)
    record(model, X)
    record(model, X)
    popped = ash.parallelize(dp8())(lambda model: nnx.pop(model, nnx.Intermediate))(model)
    assert_same(popped, (expected, expected))
    assert not hasattr(model, "seen")


def test_a_returned_module_is_the_one_passed():
    model = MLP(nnx.Rngs(0))
    assert (
        ash.parallelize(dp8(), DP)(lambda model, batch: (model, model(batch)))(model, X)[0] is model
    )


def test_split_state_comes_back_placed():
    graphdef, state = nnx.split(state_maker()())

    def functional(state, batch):
        objects = nnx.merge(graphdef, state)
        loss = train_step(*objects, batch)
        return nnx.state(objects), loss

    expected = jax.jit(functional)(state, regression_batch())
    result = ash.parallelize(dp2_tp4(), DP, MEGATRON)(functional)(state, regression_batch())
    assert_same(result, expected)
    assert result[0][0]["up"]["bias"][...].sharding.spec == P("tp")


def test_modules_as_pytrees_match_untagged_ones():
    mask = jax.tree.map(lambda leaf: leaf.ndim > 1, Stack(nnx.Rngs(0)))

    def decayed(model, batch):
        grads = jax.grad(squared_error)(model, batch)
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *grads.blocks)
        return jax.tree.map(lambda g, keep: g * keep, grads, mask), stacked

    model, batch = Stack(nnx.Rngs(0)), regression_batch()
    expected = jax.jit(decayed)(model, batch)
    assert_same(ash.parallelize(dp2_tp4(), DP, MEGATRON)(decayed)(model, batch), expected)


def test_scanned_layers():
    class Scanned(nnx.Module):
        def __init__(self, rngs):
            self.layers = nnx.vmap(MLP)(rngs.fork(split=4))

        def __call__(self, x):
            return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)

    step, args = check_training(
        ash.parallelize(dp2_tp4(), DP, MEGATRON), state_maker(Scanned, optax.sgd(0.01))
    )
    placements = step.plan(*args).placements
    assert placements["model.layers.up.kernel"].spec == P(None, None, "tp")
    assert placements["model.layers.down.kernel"].spec == P(None, "tp", None)


def test_partitioning_metadata_and_logical_rules():
    class Annotated(MLP):
        def __init__(self, rngs):
            super().__init__(rngs)
            init = nnx.with_partitioning(nnx.initializers.normal(), (None, "hidden"))
            self.up = nnx.Linear(8, 32, kernel_init=init, rngs=rngs)

    step = ash.parallelize(dp2_tp4(), DP)(train_step)
    with nnx.logical_axis_rules([("hidden", "tp")]):
        model, optimizer = step.init(state_maker(Annotated), regression_batch())
        step(model, optimizer, regression_batch())
    assert model.up.kernel[...].sharding.spec == P(None, "tp")
    assert model.down.kernel[...].sharding.spec == P("tp", None)


def test_module_paths_survive_remat_and_no_patch_stays():
    class Recomputed(MLP):
        @nnx.remat
        def __call__(self, x):
            return super().__call__(x)

    class Model(Stack):
        def __init__(self, rngs):
            self.blocks = nnx.List([Recomputed(rngs) for _ in range(2)])

    methods = dict(vars(nnx.Linear)), dict(vars(Recomputed))
    step, args = check_training(ash.parallelize(dp2_tp4(), DP, MEGATRON), state_maker(Model))
    modules = {c.module for c in step.plan(*args).collectives if c.axes == ("tp",)}
    assert {"blocks.0.down", "blocks.1.down"} <= modules
    with pytest.raises(ZeroDivisionError):
        ash.parallelize(dp8())(lambda model: 1 / 0)(args[0])
    assert methods == (dict(vars(nnx.Linear)), dict(vars(Recomputed)))


def test_a_step_does_not_keep_a_model_alive():
    step, model = ash.parallelize(dp8(), DP)(forward), MLP(nnx.Rngs(0))
    step(model, X)
    kernel = weakref.ref(model.up.kernel[...])
    del model
    gc.collect()
    assert kernel() is None


@pytest.mark.parametrize("kind", ["ref", "hijax"])
def test_ref_and_hijax_variables_are_refused(kind):
    model = MLP(nnx.Rngs(0))
    model.up.bias = nnx.Param(jnp.ones(32), **{kind: True})
    with pytest.raises(ash.ShardingError, match=r"up\.bias is a Ref or a hijax"):
        ash.parallelize(dp8(), DP)(forward)(model, X)


def test_cached_partial():
    state, expected, batch = state_maker()(), state_maker()(), regression_batch()
    step = nnx.cached_partial(ash.parallelize(dp8(), DP)(train_step), *state)
    for _ in range(2):
        assert_same(step(batch), train_step(*expected, batch))


def test_lora_is_not_split_on_its_rank():
    class Adapted(MLP):
        def __init__(self, rngs):
            self.up = nnx.LoRALinear(8, 32, lora_rank=2, rngs=rngs)
            self.down = nnx.LoRALinear(32, 8, lora_rank=2, rngs=rngs)

    step, args = check_training(ash.parallelize(dp2_tp4(), DP, MEGATRON), state_maker(Adapted))
    assert {collective.kind for collective in step.plan(*args).collectives} == {"all-reduce"}
