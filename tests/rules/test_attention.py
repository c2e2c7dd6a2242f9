"""cuDNN's attention."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import autoshard as ash
from autoshard.compat import cudnn_attention as cudnn
from autoshard.hardware.virtual import virtual_devices
from tests.support import DP, assert_same, integers, normal

ROWS, LENGTH, HEADS, WIDTH = 4, 6, 4, 8
BY_HEADS = ash.Place({"weights.q": P(None, "tp")})


def problem(kv_heads=2, bias=None, mask=None, lengths=False, dtype=np.float32):
    """Weights and a batch. A bias or mask is given by its numbers of rows and heads."""
    weights = {"q": normal(WIDTH, HEADS, WIDTH) / 3}
    weights |= {name: normal(WIDTH, kv_heads, WIDTH, seed=i) / 3 for i, name in enumerate("kv")}
    batch = {"x": normal(ROWS, LENGTH, WIDTH)}
    if bias:
        (batch if bias[0] > 1 else weights)["bias"] = normal(*bias, LENGTH, LENGTH)
    weights, batch = jax.tree.map(lambda x: x.astype(dtype), (weights, batch))
    if mask:
        batch["mask"] = (integers(2, *mask, LENGTH, LENGTH) > 0) | (np.arange(LENGTH) == 0)
    if lengths:
        batch["query_seq_lengths"] = integers(LENGTH, ROWS, low=1)
        batch["key_value_seq_lengths"] = integers(LENGTH + 1, ROWS, low=1)
    return weights, batch


def gradients(weights, batch, attend=None):
    attend = attend or functools.partial(jax.nn.dot_product_attention, implementation="cudnn")

    def loss(weights):
        extras = batch | weights
        x, *projections = map(extras.pop, "xqkv")
        q, k, v = (jnp.einsum("btd,dnh->btnh", x, w) for w in projections)
        return (attend(q, k, v, **extras) ** 2).mean(1).sum()

    return jax.value_and_grad(loss)(weights)


def heads_first(q, k, v):
    return cudnn.dot_product_attention(*(x.swapaxes(1, 2) for x in (q, k, v)), qkv_layout="BNTH")


CASES = {
    "grouped": {},
    "one-kv-head": {"kv_heads": 1, "lengths": True},
    "shared-bias": {"bias": (1, 1)},
    "bias-by-head": {"bias": (1, HEADS), "kv_heads": HEADS},
    "bias-and-mask-by-row": {"bias": (ROWS, HEADS), "mask": (ROWS, 1)},
}


def parallel(function, *strategies, devices=None, **options):
    mesh = ash.make_mesh({"dp": 2, "tp": 2}, devices)
    return ash.parallelize(mesh, DP, BY_HEADS, *strategies, **options)(function)


@pytest.mark.parametrize("case", CASES)
def test_it_splits_over_rows_and_heads_with_no_gather(cudnn_on_cpu, case):
    arguments = problem(**CASES[case])
    step = parallel(gradients, strict=True)
    expected = jax.jit(functools.partial(gradients, attend=jax.nn.dot_product_attention))
    assert_same(step(*arguments), expected(*arguments))
    compiled = step.plan(*arguments).compile()[0].as_text()
    assert not re.search("all-gather|all-to-all", compiled)


@pytest.mark.parametrize(
    ("strategies", "options", "attend", "case"),
    [
        ([ash.Microbatch(2)], {}, None, {"bias": (1, 1), "lengths": True}),
        ([], {"lowering": "jit"}, None, {"bias": (1, 1), "kv_heads": 1}),
        ([], {}, heads_first, {}),
    ],
    ids=["microbatches", "jit", "heads-first"],
)
def test_it_equals_one_device_in_other_programs(cudnn_on_cpu, strategies, options, attend, case):
    function, arguments = functools.partial(gradients, attend=attend), problem(**case)
    step = parallel(function, *strategies, strict=True, **options)
    assert_same(step(*arguments), jax.jit(function)(*arguments))


def test_a_split_sequence_moves_to_the_heads(cudnn_on_cpu):
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    fused = functools.partial(gradients, attend=functools.partial(attend, implementation="cudnn"))
    mesh, arguments = ash.make_mesh({"cp": 2, "tp": 2}), problem()
    step = ash.parallelize(mesh, ash.ContextParallel("cp"), BY_HEADS, strict=True)(fused)
    assert_same(step(*arguments), jax.jit(functools.partial(gradients, attend=attend))(*arguments))
    assert "all-to-all" in step.plan(*arguments).compile()[0].as_text()


def test_the_real_kernels_are_lowered_at_each_devices_shapes(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91100)
    step, arguments = parallel(gradients), problem(dtype=jnp.bfloat16)
    module = jax.jit(step).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    calls = re.findall(r"__cudnn\$(\w+).* : \(tensor<(\w+)>, tensor<(\w+)>", module)
    shapes = "2x6x2x8xbf16", "2x6x1x8xbf16"
    assert calls == [("fmhaSoftmax", *shapes), ("fmhaSoftmaxBackward", *shapes)]
    assert "all_gather" not in module


def test_it_is_planned_for_virtual_gpus_and_leaves_jax_as_it_was():
    before, arguments = dict(vars(cudnn)), problem(dtype=jnp.bfloat16, mask=(ROWS, 1))
    plan = parallel(gradients, devices=virtual_devices("h100", 4), strict=True).plan(*arguments)
    assert {collective.kind for collective in plan.collectives} == {"all-reduce"}
    assert plan.placements["weights.k"].spec == P(None, "tp", None)
    assert vars(cudnn) == before


def test_the_virtual_gpus_own_limits_apply():
    def attend(batch):
        return jax.nn.dot_product_attention(batch, batch, batch, implementation="cudnn")

    def plan(chip):
        step = ash.parallelize(ash.make_mesh({"dp": 2}, virtual_devices(chip, 2)), DP)(attend)
        return step.plan(jax.ShapeDtypeStruct((ROWS, LENGTH, HEADS, 256), jnp.bfloat16))

    before = dict(vars(cudnn))
    assert not plan("h100").collectives
    with pytest.raises(NotImplementedError, match="head dim must be <= 128"):
        plan("a100")
    assert vars(cudnn) == before


def test_dropout_inside_the_kernel_is_a_fallback():
    attend = functools.partial(cudnn.dot_product_attention, dropout_rate=0.1)
    step = parallel(functools.partial(gradients, attend=attend), devices=virtual_devices("h100", 4))
    plan = step.plan(*problem(dtype=jnp.bfloat16))
    assert ["dropout" in fallback.reason for fallback in plan.fallbacks] == [True, True]
