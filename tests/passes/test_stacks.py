"""Pipelines over scanned layers, with JAX's transformations around them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import autoshard as ash
from tests.support import check_on, held_share, normal, plan_on

X, STACK = normal(8, 8), normal(4, 8, 8) / 3
TWO_STAGES = {"pp": 2}, [ash.Pipeline("pp", microbatches=2)]


def scanned(stack, x):
    return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, stack)[0]


def recomputed_by_hand(function):
    custom = jax.custom_vjp(function)
    custom.defvjp(
        lambda *args: (function(*args), args), lambda args, g: jax.vjp(function, *args)[1](g)
    )
    return custom


WRAPPED = {
    "remat": jax.checkpoint(scanned),
    "remat twice": jax.checkpoint(lambda w, x: jax.checkpoint(scanned)(w, 2 * x / 2)),
    "barrier": lambda w, x: scanned(*lax.optimization_barrier((w, x))),
    "custom_vjp": recomputed_by_hand(scanned),
    "cond": lambda w, x: lax.cond(x.sum() < 1e6, scanned, lambda w, x: jnp.zeros_like(x), w, x),
}


def gradient_of(model):
    def step(stack, batch):
        value, grads = jax.value_and_grad(lambda w: (model(w, batch) ** 2).mean())(stack)
        return stack - grads, value

    return step


def compiled_flops(plan):
    return sum(program.cost_analysis()["flops"] for program in plan.compile())


@pytest.mark.parametrize("name", WRAPPED)
def test_a_wrapper_around_the_layers_changes_no_gradient_and_moves_no_weight(name):
    plan = check_on(*TWO_STAGES, gradient_of(WRAPPED[name]), STACK, X)
    assert held_share(plan, "stack", STACK.shape) == 1 / 2
    batch_for_the_predicate = X.nbytes if name == "cond" else 0
    assert plan.sent_bytes <= 1.1 * X.nbytes + batch_for_the_predicate


@pytest.mark.parametrize(
    "wrap",
    [
        jax.checkpoint,
        recomputed_by_hand,
        lambda model: jax.checkpoint(recomputed_by_hand(model)),
        lambda model: recomputed_by_hand(jax.checkpoint(model)),
        lambda model: jax.named_call(jax.checkpoint(jax.named_call(model))),
        lambda model: jax.jit(jax.checkpoint(model)),
    ],
    ids=["remat", "by hand", "remat outside", "remat inside", "named", "jit"],
)
def test_recomputing_a_list_of_layers_moves_no_weight(wrap):
    def model(layers, x):
        for w in layers:
            x = jnp.tanh(x @ w)
        return x

    def step(layers, batch):
        return jax.grad(lambda layers: (wrap(model)(layers, batch) ** 2).mean())(layers)

    plan = plan_on(*TWO_STAGES, step, list(STACK), X)
    assert plan.sent_bytes <= 1.1 * X.nbytes


def test_a_remat_that_is_dropped_runs_the_layers_once():
    args = normal(4, 64, 64), normal(8, 64)
    plain, wrapped = (
        plan_on(*TWO_STAGES, gradient_of(f), *args) for f in (scanned, WRAPPED["remat"])
    )
    assert any("spans stages" in note for note in wrapped.notes)
    assert compiled_flops(wrapped) <= 1.05 * compiled_flops(plain)


def test_half_of_a_constant_does_not_stand_in_for_a_whole_one():
    def step(stack, weight, batch):
        _, sizes = lax.scan(lambda h, w: (jnp.tanh(h @ w), (h**2).mean()), batch, stack)
        return (sizes * jnp.full(4, weight)).sum() / jnp.full(4, weight).sum()

    check_on(*TWO_STAGES, step, STACK, np.float32(0.5), X)


def test_results_over_all_layers_are_summed_compared_or_shared():
    def step(stack, batch):
        halved, count = lax.fori_loop(0, 3, lambda _, c: (c[0] / 2, c[1] + 1), (stack, 0))
        mixed = lax.fori_loop(0, 3, lambda _, w: w - w.mean(0), stack)
        tied, scale = lax.optimization_barrier((stack, jnp.float32(3)))
        summaries = (
            stack.sum(0),
            stack.max(),
            (stack > 0).all(0),
            stack.argmax(0),
            tied.sum() * scale,
        )
        return scanned(stack, batch), halved, count, mixed, summaries

    check_on(*TWO_STAGES, step, STACK, X)


def test_muons_iteration_runs_on_each_stages_own_layers():
    numbers = optax.contrib.MuonDimensionNumbers(1, 2)
    muon = optax.contrib.muon(0.01, muon_weight_dimension_numbers=numbers)

    def step(stack, moments, batch):
        grads = jax.grad(lambda w: (scanned(w, batch) ** 2).mean())(stack)
        updates, moments = muon.update(grads, moments, stack)
        return stack + updates, moments

    plan = check_on(*TWO_STAGES, step, STACK, muon.init(STACK), X)
    assert plan.sent_bytes <= 1.1 * X.nbytes
