"""What a step holds or takes beside arrays, and when it is traced again."""

import dataclasses
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import autoshard as ash
from tests.support import DP, assert_same, dp8, normal

X = normal(8, 8)


@dataclasses.dataclass
class Config:
    scale: list


class Scaled(nnx.Module):
    def __init__(self, setting, read):
        self.w, self.setting, self.read = nnx.Param(jnp.ones(8), tags=["a"]), setting, read


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda: [2], lambda setting: setting),
        (lambda: {"scale": [2]}, lambda setting: setting["scale"]),
        (lambda: Config([2]), lambda setting: setting.scale),
    ],
    ids=["list", "dict", "dataclass"],
)
def test_an_attribute_that_is_not_hashable(make, read):
    traces = []

    @ash.parallelize(dp8(), DP)
    def step(model, batch):
        traces.append(None)
        model.w[...] += 1
        return batch @ model.w[...] * model.read(model.setting)[0]

    first, second = Scaled(make(), read), Scaled(make(), read)
    assert_same([step(first, X), step(second, X)], [4 * X.sum(1)] * 2)
    assert len(traces) == 1
    read(first.setting)[0] = 3
    assert_same([step(first, X), step(second, X)], [9 * X.sum(1), 6 * X.sum(1)])


def test_leaves_that_are_no_arrays_are_static_and_numbers_are_not():
    traces = []

    @ash.parallelize(dp8(), DP)
    def step(options, batch):
        traces.append(None)
        y = options["activation"](batch).astype(options["dtype"]) * options["scale"]
        return {"y": y, "mode": options["mode"].upper(), "activation": options["activation"]}

    options = {"activation": jnp.sin, "dtype": np.float32, "mode": "train", "scale": 2.0}
    for changed in ({}, {"scale": 3.0}, {"activation": jnp.cos}):
        given = options | changed
        result = step(given, X)
        assert_same(result["y"], given["activation"](X) * given["scale"])
        assert (result["mode"], result["activation"]) == ("TRAIN", given["activation"])
    assert len(traces) == 2


def test_arrays_inside_something_that_is_no_pytree_are_refused():
    with pytest.raises(ash.ShardingError, match=r"argument holds a Config with arrays.*register"):
        ash.parallelize(dp8())(lambda batch: batch.scale.sum())(Config(X))
    with pytest.raises(ash.ShardingError, match="result holds a Config with arrays"):
        ash.parallelize(dp8())(lambda batch: Config(batch))(X)


def test_an_equinox_model_trains_and_is_saved(tmp_path):
    optimizer = optax.sgd(0.1, 0.9)

    def make_state():
        mlp = eqx.nn.MLP(8, 8, 16, 1, key=jax.random.key(0))
        model = eqx.nn.Sequential([mlp, eqx.nn.Dropout(0.25)])
        return model, optimizer.init(eqx.filter(model, eqx.is_array))

    def step(model, opt_state, batch):
        def loss(model):
            return jax.vmap(lambda x: model(x, key=jax.random.key(1)))(batch).mean()

        updates, opt_state = optimizer.update(eqx.filter_grad(loss)(model), opt_state)
        return eqx.apply_updates(model, updates), opt_state

    parallel = ash.parallelize(dp8(), ash.FSDP("dp"), donate_argnums=(0, 1))(step)
    state = parallel(*parallel.init(make_state, X), X)
    ash.save(tmp_path / "c", state)
    state = parallel(*ash.restore(tmp_path / "c", parallel.plan(*state, X).shardings[:2]), X)
    expected = eqx.filter_jit(step)(*eqx.filter_jit(step)(*make_state(), X), X)
    assert_same(eqx.filter(state, eqx.is_array), eqx.filter(expected, eqx.is_array))
    assert state[0].layers[1].p == 0.25
    assert not state[0].layers[0].layers[0].weight.is_fully_replicated


def test_a_filter_jitted_step_keeps_its_python_numbers_static():
    step = eqx.filter_jit(lambda copies, batch: jnp.tile(batch, (1, copies)))
    assert_same(ash.parallelize(dp8(), DP)(step)(2, X), np.tile(X, (1, 2)))


def test_clear_caches_drops_the_program(monkeypatch):
    # Emptying all of JAX's caches would slow the tests that follow.
    from jax._src import util

    setting = {"scale": 1.0}
    before = set(util._caches)
    step = ash.parallelize(dp8(), DP)(lambda batch: batch * setting["scale"])
    own = dict.fromkeys(set(util._caches) - before, "")
    step(X)
    setting["scale"] = 2.0
    assert_same(step(X), X)
    monkeypatch.setattr(util, "_caches", own)
    jax.clear_caches()
    assert_same(step(X), 2 * X)


def test_threads_that_trace_at_once_leave_classes_as_they_were():
    is_inside, may_leave = threading.Event(), threading.Event()

    class Model(nnx.Module):
        def __call__(self, x):
            is_inside.set()
            may_leave.wait()
            return x

    def plan():
        ash.parallelize(dp8(), DP)(lambda model, batch: model(batch)).plan(Model(), X)

    before = Model.__call__
    first, second = threading.Thread(target=plan), threading.Thread(target=plan)
    first.start()
    is_inside.wait()
    second.start()
    second.join(0.3)  # It gets as far as the lock.
    may_leave.set()
    first.join()
    second.join()
    assert Model.__call__ is before


class Counting(eqx.Module):
    copies: int


def test_a_number_in_an_equinox_module_is_traced_unless_the_model_must_read_it():
    traces = []

    @ash.parallelize(dp8(), DP)
    def count(state, batch):
        traces.append(None)
        return Counting(state.copies + 1), batch * state.copies

    state = Counting(1)
    for _ in range(3):
        state, result = count(state, X)
    assert_same(result, 3 * X)
    assert len(traces) == 1
    tile = ash.parallelize(dp8(), DP)(lambda state, batch: batch.repeat(state.copies, 1))
    for copies in (2, 3):
        assert_same(tile(Counting(copies), X), X.repeat(copies, 1))


def test_a_change_to_a_plain_object_is_seen():
    class Settings:
        def __init__(self):
            self.scale = 1.0

    settings, step = Settings(), ash.parallelize(dp8(), DP)(lambda s, batch: batch * s.scale)
    step(settings, X)
    settings.scale = 2.0
    assert_same(step(settings, X), 2 * X)
