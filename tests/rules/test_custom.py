"""An opaque row-wise kernel: a fallback alone, and no gather with a rule or local_map."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.extend.core import Primitive
from jax.interpreters import mlir

import autoshard as ash
from autoshard.rules.registry import MAKERS
from tests.support import DP, assert_same, check, compiled_traffic, dp8, normal

X, SCALE = normal(16, 8), normal(8)
both_lowerings = pytest.mark.parametrize("lowering", ["shard_map", "jit"])


def reference_norm(x, scale):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True)) * scale


@jax.custom_vjp
def pallas_norm(x, scale):
    def kernel(x_ref, scale_ref, out_ref):
        out_ref[...] = reference_norm(x_ref[...], scale_ref[...])

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x, scale)


pallas_norm.defvjp(
    lambda *args: (pallas_norm(*args), args), lambda args, g: jax.vjp(reference_norm, *args)[1](g)
)


@pytest.fixture
def row_softmax():
    primitive = Primitive("row_softmax")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(jax.nn.softmax, multiple_results=False))
    yield primitive
    MAKERS.pop(primitive.name, None)


@both_lowerings
def test_a_kernel_without_a_rule_is_a_reported_fallback(lowering):
    def step(scale, x):
        return pallas_norm(x, scale)

    plan = check(step, SCALE, X, mesh=dp8(), lowering=lowering)
    (fallback,) = plan.fallbacks
    assert fallback.operation == "pallas_call"
    assert "test_custom.py:" in fallback.source
    assert fallback.sent_bytes == compiled_traffic(plan)["all-gather"].sent
    assert "pallas_call" in str(plan)
    with pytest.raises(ash.ShardingError, match=r"test_custom.py:\d+: pallas_call"):
        ash.parallelize(dp8(), DP, strict=True)(step)(SCALE, X)


@both_lowerings
def test_local_map_runs_a_pallas_kernel_and_its_gradient_on_shards(lowering):
    norm = ash.local_map(pallas_norm, "... _, _ -> ... _")
    gradient = jax.value_and_grad(lambda scale, x: jnp.sin(norm(x, scale)).sum(), argnums=(0, 1))
    plan = check(gradient, SCALE, X, mesh=dp8(), lowering=lowering, strict=True)
    assert set(compiled_traffic(plan)) == {"all-reduce"}


@both_lowerings
def test_local_map_with_a_summed_name_under_vmap(lowering):
    matmul = ash.local_map(jnp.dot, "b i, i o -> b o", summed="i")
    gradient = jax.grad(lambda w, x: jnp.sin(jax.vmap(matmul, (0, None))(x, w)).sum())
    strategies = DP, ash.Place({"w": {"tp": ash.Shard(0)}})
    plan = check(gradient, normal(8, 4), normal(4, 6, 8), strategies=strategies, lowering=lowering)
    assert {c.kind for c in plan.collectives} == {"all-reduce"}


def test_a_name_that_is_not_summed_stays_whole():
    row_max = ash.local_map(lambda x: x.max(1), "b d -> b")
    gradient = jax.grad(lambda x: (row_max(x) ** 2).sum())
    check(gradient, X, strategies=(DP, ash.Place({"x": {"tp": ash.Shard(1)}})))


@both_lowerings
@pytest.mark.parametrize("signature", ["b _ -> b _", lambda shape: "... _ -> ... _"])
def test_a_registered_rule(row_softmax, signature, lowering):
    ash.register_rule(row_softmax, signature)
    step = ash.parallelize(dp8(), DP, lowering=lowering, strict=True)(lambda x: row_softmax.bind(x))
    assert_same(step(X), jax.nn.softmax(X))
    assert not compiled_traffic(step.plan(X))


@pytest.mark.parametrize(
    ("function", "signature", "message"),
    [
        (jnp.sin, "b d", "not a signature"),
        (jnp.sin, "b b -> b b", "twice"),
        (jnp.sin, "bd -> bd", "does not describe"),
        (jnp.sin, "b d -> d b", "does not describe"),
        (lambda x: jnp.zeros((16, 8)), "b d -> b d", "take sizes from the operands"),
    ],
)
def test_a_wrong_signature(function, signature, message):
    with pytest.raises(ash.ShardingError, match=message):
        ash.parallelize(dp8(), DP)(lambda x: ash.local_map(function, signature)(x))(X)
