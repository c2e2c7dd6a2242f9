"""ContextParallel on cuDNN's attention: by heads, by repeated heads, or in a ring."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import autoshard as ash
from autoshard.compat import cudnn_attention as cudnn
from tests.passes.small_models import sgd, weights
from tests.support import DP, assert_plan_is_true, assert_same, normal

CP = ash.ContextParallel("cp")
DIM, DEPTH = 16, 8
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def attend(q, k, v, implementation, is_causal=True):
    return jax.nn.dot_product_attention(q, k, v, is_causal=is_causal, implementation=implementation)


def heads_first(q, k, v, implementation):
    if implementation == "xla":
        return attend(q, k, v, implementation)
    options = {"qkv_layout": "BNTH", "mask_type": cudnn.MaskType.CAUSAL, "scale": DEPTH**-0.5}
    mixed = cudnn.dot_product_attention(*(x.swapaxes(1, 2) for x in (q, k, v)), **options)
    return mixed.swapaxes(1, 2)


def loss_of(attention, implementation="cudnn", wrap=lambda layer: layer, depth=DEPTH):
    def layer(x, w):
        q, k, v = ((x @ w[name]).reshape(*x.shape[:2], -1, depth) for name in "qkv")
        return x + attention(q, k, v, implementation).reshape(*x.shape[:2], -1) @ w["out"], None

    return lambda params, batch: (lax.scan(wrap(layer), batch, params)[0] ** 2).mean()


def shapes(heads, kv_heads, dim=DIM, depth=DEPTH):
    wide, narrow = (2, dim, heads * depth), (2, dim, kv_heads * depth)
    return {"q": wide, "k": narrow, "v": narrow, "out": (2, heads * depth, dim)}


def checked(attention, heads, kv_heads, mesh, *strategies, rows=1, wrap=lambda layer: layer):
    """Compares an update with plain attention's on one device, and returns the plan."""
    sizes = shapes(heads, kv_heads)
    params, batch = dict(zip(sizes, weights(*sizes.values()), strict=True)), normal(rows, 64, DIM)
    step = ash.parallelize(ash.make_mesh(mesh), CP, *strategies)(sgd(loss_of(attention, wrap=wrap)))
    assert_same(step(params, batch), jax.jit(sgd(loss_of(attention, "xla")))(params, batch))
    return step.plan(params, batch)


def planned(heads, kv_heads, length, devices, **options):
    def typed(shape):
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    mesh = ash.make_mesh({"cp": devices}, ash.virtual_devices("h100", devices))
    params = {name: typed(shape) for name, shape in shapes(heads, kv_heads, 128, 128).items()}
    step = ash.parallelize(mesh, CP, **options)(sgd(loss_of(attend, depth=128)))
    return step.plan(params, typed((1, length, 128)))


def has_ring(plan):
    return any("round the ring" in collective.reason for collective in plan.collectives)


def test_too_few_key_value_heads_are_repeated(cudnn_on_cpu):
    plan = checked(attend, 8, 2, {"cp": 4})
    assert {collective.kind for collective in plan.collectives} == {"all-to-all", "all-reduce"}
    assert_plan_is_true(plan)


RINGS = {
    "causal": (attend, {"cp": 4}, [], {}),
    "unmasked": (functools.partial(attend, is_causal=False), {"cp": 4}, [], {}),
    "two devices": (attend, {"cp": 2}, [], {}),
    "eight devices": (attend, {"cp": 8}, [], {}),
    "heads first": (heads_first, {"cp": 4}, [], {}),
    "remat": (attend, {"cp": 4}, [], {"wrap": jax.checkpoint}),
    "rows": (attend, {"dp": 2, "cp": 4}, [DP, ash.Microbatch(3)], {"rows": 6}),
    "pipeline": (attend, {"pp": 2, "cp": 4}, [ash.Pipeline("pp", microbatches=2)], {"rows": 2}),
}


@pytest.mark.parametrize("name", ["causal", *map(slow, list(RINGS)[1:])])
def test_heads_that_dont_divide_take_a_ring(cudnn_on_cpu, name):
    attention, mesh, strategies, options = RINGS[name]
    plan = checked(attention, 3, 1, mesh, *strategies, **options)
    assert has_ring(plan)
    assert {c.kind for c in plan.collectives} == {"collective-permute", "all-reduce"}
    if not plan.pipeline:
        assert_plan_is_true(plan)


def windowed(q, k, v, implementation):
    options = {"local_window_size": (5, 0), "implementation": implementation}
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, **options)


def to_a_few_keys(q, k, v, implementation):
    return attend(q, k[:, :6], v[:, :6], implementation, is_causal=False)


def biased(q, k, v, implementation):
    bias = jnp.cos(q[:, None, :, 0, :1] - k[:, None, None, :, 0, 0])
    return jax.nn.dot_product_attention(q, k, v, bias, implementation=implementation)


@pytest.mark.parametrize("attention", [windowed, slow(to_a_few_keys), slow(biased)])
def test_where_no_ring_applies_heads_are_padded(cudnn_on_cpu, attention):
    plan = checked(attention, 6, 2, {"cp": 4})
    local = plan._evidence.compilation.local
    assert {op.inputs[0].shape[2] for op in local.walk() if "attention" in op.name} == {2}


@pytest.mark.slow
def test_padded_heads_leave_micro_batches_apart(cudnn_on_cpu):
    plan = checked(windowed, 3, 1, {"cp": 2}, ash.Microbatch(3), rows=3)
    assert not any("twice" in note for note in plan.notes)


@pytest.mark.slow
def test_a_ring_on_heads_that_tensor_parallelism_splits(cudnn_on_cpu):
    tensor = ash.TensorParallel("tp", column=["q", "k", "v"], row="out")
    assert has_ring(checked(attend, 6, 2, {"cp": 4, "tp": 2}, tensor))


@pytest.mark.parametrize(("heads", "kv_heads", "devices"), [(32, 8, 16), (28, 4, 8)])
def test_each_device_does_its_share_of_a_causal_mask(heads, kv_heads, devices):
    whole = planned(heads, kv_heads, 2**17, 1)._evidence.estimate.flops
    assert (
        planned(heads, kv_heads, 2**17, devices)._evidence.estimate.flops < 1.01 * whole / devices
    )


def test_the_backward_pass_exchanges_only_gradients():
    plan = planned(32, 8, 2**15, 8)
    exchanged = sum(c.sent_bytes for c in plan.collectives if c.kind != "all-reduce")
    layers, passes, widths = 2, 2, 2 * (32 + 8) * 128
    assert exchanged == layers * passes * 7 / 8 * (2**15 / 8) * widths * 2


def test_a_ring_takes_over_where_whole_keys_and_values_are_too_large():
    assert not has_ring(planned(8, 1, 2**20, 8))
    assert has_ring(
        planned(8, 1, 2**20, 8, hardware=ash.Hardware.named("h100", memory_bytes=4 * 10**9))
    )
