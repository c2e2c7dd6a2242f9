"""Pipelined steps that run several models, or go through the stages more than once."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax

import autoshard as ash
from tests.support import Stack, check, normal, regression_batch, state_maker

X = normal(4, 8)
LAYERS = {f"layer_{i}": normal(8, 8, seed=i) / 2 for i in range(4)}
TWO = ash.Pipeline("pp", microbatches=2)


def pp2():
    return ash.make_mesh({"pp": 2})


def model(params, x):
    for w in params.values():
        x = jnp.tanh(x @ w)
    return x


def scanned(stack, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0]


def loss(params, x):
    return (model(params, x) ** 2).mean()


def descended(params, x):
    return jax.tree.map(jnp.subtract, params, jax.grad(loss)(params, x))


def sharpness_aware(params, x):
    return jax.grad(loss)(descended(params, x), x)


def loss_after_the_update(params, x):
    params = descended(params, x)
    return params, loss(params, x)


def gradient_penalty(params, x):
    return jax.grad(lambda params: (jax.grad(loss, 1)(params, x) ** 2).sum())(params)


def adversarial(params, x):
    return jax.grad(loss)(params, x + jnp.sign(jax.grad(loss, 1)(params, x)) / 8)


def clipped_examples(params, x):
    grads = jax.vmap(jax.grad(loss), (None, 0))(params, x)
    norms = jnp.sqrt(sum((g**2).sum((1, 2)) for g in grads.values()))
    return {name: jnp.tensordot(1 / norms, g, 1) for name, g in grads.items()}


def assert_even_and_no_weight_moves(plan):
    first, second = plan.pipeline.stages
    assert first.parameter_bytes == second.parameter_bytes
    assert all(c.bytes < 8 * 8 * 4 for c in plan.collectives)


@pytest.mark.parametrize(
    "step",
    [sharpness_aware, loss_after_the_update, gradient_penalty, adversarial, clipped_examples],
)
def test_further_sweeps_are_exact(step):
    plan = check(step, LAYERS, X, mesh=pp2(), strategies=[TWO])
    assert plan.pipeline.schedule == "gpipe"
    assert any("#2" in timed.task.kind for timed in plan.pipeline.timeline)
    assert "gpipe" in plan._repr_html_()
    assert_even_and_no_weight_moves(plan)


def test_only_gpipe_makes_further_sweeps():
    step = ash.parallelize(pp2(), ash.Pipeline("pp", schedule="1f1b"))(adversarial)
    with pytest.raises(ash.CouplingError, match=r"stages again, at .*test_sweeps.py:\d+.*gpipe"):
        step.plan(LAYERS, X)


def test_work_on_input_gradients_stays_in_the_backward_sweep():
    def saliency(params, x):
        return abs(jax.grad(loss, 1)(params, x))

    assert check(saliency, LAYERS, X, mesh=pp2(), strategies=[TWO]).pipeline.schedule == "1f1b"


@pytest.mark.parametrize("split", [None, "blocks", {"model.blocks.1": ash.SplitPoint.END}])
def test_a_reference_model_is_cut_like_the_trained_one(split):
    def step(model, optimizer, reference, batch):
        target = reference(batch["x"])
        grads = nnx.grad(lambda model: ((model(batch["x"]) - target) ** 2).mean())(model)
        optimizer.update(model, grads)

    state = nnx.eval_shape(state_maker(Stack, layers=4))
    reference = nnx.eval_shape(lambda: Stack(nnx.Rngs(1), layers=4))
    parallel = ash.parallelize(pp2(), ash.Pipeline("pp", split=split))(step)
    assert_even_and_no_weight_moves(parallel.plan(*state, reference, regression_batch(8)))


def test_a_scanned_reference_is_cut_too():
    def distance(params, reference, x):
        return ((scanned(reference["layers"], x) - scanned(params["layers"], x)) ** 2).mean()

    params, reference = ({"layers": normal(4, 8, 8, seed=i) / 2} for i in range(2))
    plan = check(jax.grad(distance), params, reference, X, mesh=pp2(), strategies=[TWO])
    assert plan.pipeline.chunks == 1
    assert_even_and_no_weight_moves(plan)


def test_a_scanned_encoder_and_decoder_each_go_round_the_stages():
    def both(params, x):
        return (scanned(params["decoder"], x + scanned(params["encoder"], x)) ** 2).mean()

    params = {"encoder": normal(2, 8, 8) / 2, "decoder": normal(4, 8, 8) / 2}
    plan = check(jax.grad(both), params, X, mesh=pp2(), strategies=[TWO])
    assert (plan.pipeline.schedule, plan.pipeline.chunks) == ("interleaved", 2)
    assert_even_and_no_weight_moves(plan)


def test_chunks_that_cannot_be_interleaved_take_gpipe():
    step = ash.parallelize(pp2(), ash.Pipeline("pp", chunks=2))(jax.grad(loss))
    plan = step.plan(LAYERS, normal(3, 8))
    assert (plan.pipeline.schedule, plan.pipeline.microbatches) == ("gpipe", 3)
    assert any("multiple of 2" in note for note in plan.notes)


def test_state_that_is_only_read_lives_with_its_reader():
    class Quantised(nnx.Module):
        def __init__(self):
            self.codes, self.scale = nnx.Variable(jnp.ones((8, 8), int)), nnx.Param(jnp.ones(8))

        def __call__(self, x):
            return x @ self.codes[...] * self.scale[...]

    layers = nnx.Sequential(Quantised(), Quantised())
    step = ash.parallelize(pp2(), ash.Pipeline("pp", split="layers"))(lambda model, x: model(x))
    assert_even_and_no_weight_moves(step.plan(layers, X))


def test_an_empty_array_does_not_keep_a_scan_whole():
    def step(params, x):
        def layer(carry, w):
            return (jnp.tanh(carry[0] @ w), carry[1] + 1), None

        return lax.scan(layer, (x, jnp.zeros(0)), params["layers"])[0]

    plan = check(step, {"layers": normal(4, 8, 8) / 2}, X, mesh=pp2(), strategies=[TWO])
    assert_even_and_no_weight_moves(plan)
