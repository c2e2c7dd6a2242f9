"""What the shared analyses find, and that the passes and the search all see it."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax

import autoshard as ash
from autoshard.passes.compile import run_passes
from autoshard.passes.pipeline.branches import open_update_branches
from tests.passes.alone import captured_step
from tests.support import check, normal, plan_on, shaped


def sorted_inputs(function, *args):
    step = captured_step(function, args, {"dp": 2}, [ash.DataParallel("dp")])
    inputs = run_passes(step, last="classify_inputs").inputs
    return [[inputs.leaves[i].name for i in kind] for kind in (inputs.weights, inputs.buffers)]


def momentum_step(w, moment, batch):
    gradient = jax.grad(lambda w: jnp.tanh(batch @ w).sum())(w)
    moment = 0.9 * moment + gradient
    return w - moment, moment


def test_hand_written_optimizer_state_is_no_weight_even_inside_a_loop():
    def several(w, moment, batch):
        return lax.scan(
            lambda state, _: (momentum_step(*state, batch), None), (w, moment), length=2
        )[0]

    for step in (momentum_step, several):
        assert sorted_inputs(step, shaped(8, 8), shaped(8, 8), shaped(4, 8)) == [["w"], ["moment"]]


class Quantised(nnx.Module):
    def __init__(self, layers):
        self.stack = nnx.Variable(jnp.zeros((layers, 512, 512), jnp.int8))
        self.order = nnx.Variable(jnp.arange(512))
        self.scale = nnx.Param(jnp.ones(512))

    def __call__(self, x):
        def layer(x, w):
            return jnp.tanh(x @ (w * self.scale[...])), None

        return lax.scan(layer, x, self.stack[...])[0][:, self.order[...]]


def infer(model, batch):
    return model(batch)


def test_quantised_weights_count_as_weights_everywhere():
    args, size = (nnx.eval_shape(lambda: Quantised(16)), shaped(8, 512)), 16 * 512 * 512
    assert sorted_inputs(infer, *args) == [["model.scale", "model.stack"], []]
    assert plan_on({"dp": 2}, [ash.DataParallel("dp")], infer, *args).memory.parameters >= size
    # The search must see that there is something to shard.
    assert plan_on({"a": 8}, [ash.Auto(memory_limit=size)], infer, *args).peak_bytes < size


def test_an_update_behind_the_users_own_accumulation_loop_is_opened_for_a_pipeline():
    def step(w, batch):
        def add(total, rows):
            return total + jax.grad(lambda w: (rows @ w).sum())(w), None

        total = lax.scan(add, jnp.zeros_like(w), batch)[0]
        return lax.cond(jnp.isfinite(total).all(), jnp.subtract, lambda w, _: w, w, total)

    graph = captured_step(step, (shaped(8, 8), shaped(2, 4, 8)), {"dp": 2}, []).graph
    assert {"cond", "scan"} & {op.name for op in open_update_branches(graph).ops} == {"scan"}


def test_the_chip_decides_whether_work_without_weights_is_worth_some_traffic():
    def model(weights, batch):
        return (batch @ batch.T) @ (batch @ weights[0]).cumsum(1) @ weights[1]

    args = [normal(256, 128) / 256, normal(128, 256) / 256], normal(64, 256) / 16
    options = {"mesh": ash.make_mesh({"tp": 4}), "strategies": [ash.TensorParallel("tp")]}
    fast, slow = (
        check(model, *args, hardware=ash.Hardware.named("h100", flops=f), **options)
        for f in (1e15, 1e9)
    )
    assert fast.sent_bytes < slow.sent_bytes


def gated(w, moment, batch):
    loss, gradient = jax.value_and_grad(lambda w: jnp.tanh(batch @ w).sum())(w)
    moment = jnp.where(jnp.isfinite(loss), 0.9 * moment, moment) + gradient
    return w - moment, moment


def anchored(w, anchor, batch):
    return w - jax.grad(lambda w: jnp.tanh(batch @ w).sum() + ((w - anchor) ** 2).sum())(w)


def generator(w, bias, batch):
    return jax.random.normal(jax.random.key(0), batch.shape) @ w + bias - batch


def binary(w, mask, batch):
    return jnp.where(mask, batch @ jnp.where(w, 1.0, -1.0), 0)


@pytest.mark.parametrize(
    ("step", "first", "second", "expected"),
    [
        (gated, shaped(8, 8), shaped(8, 8), [["w"], ["moment"]]),
        (anchored, shaped(8, 8), shaped(8, 8), [["w"], ["anchor"]]),
        (generator, shaped(8, 8), shaped(8), [["w", "bias"], []]),
        (binary, shaped(8, 8, dtype=bool), shaped(8, dtype=bool), [["w"], []]),
    ],
)
def test_a_weight_is_what_the_model_applies(step, first, second, expected):
    assert sorted_inputs(step, first, second, shaped(4, 8)) == expected


def test_auto_finds_the_weights_of_a_step_with_no_batch():
    def sample(weights, key):
        return jnp.tanh(jax.random.normal(key, (2, 64)) @ weights[0]) @ weights[1]

    size, args = 2 * 64 * 64 * 4, ([shaped(64, 64)] * 2, jax.random.key(0))
    assert plan_on({"a": 4}, [ash.Auto(memory_limit=size)], sample, *args).peak_bytes < size
