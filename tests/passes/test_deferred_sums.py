"""A sum over devices or micro-batches is put off only where that changes nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autoshard as ash
from tests.support import DP, check_on, compiled_bytes, normal, plan_on, shaped

LOOP = {"dp": 2}, [DP, ash.Microbatch(2)]
CANCELLING = {"bfloat16": (1000.5, -1000), "float16": (70000, -69999)}


@pytest.mark.parametrize("dtype", CANCELLING)
@pytest.mark.parametrize("length", [2, 300])
def test_a_sum_is_narrowed_only_once_it_is_complete(dtype, length):
    batch = np.zeros(8, np.float32)
    batch[[0, 2]] = CANCELLING[dtype]

    def step(scales, batch):
        def add(total, scale):
            narrow = (batch * scale).sum().astype(dtype)
            return total + narrow, narrow

        return lax.scan(add, jnp.zeros((), dtype), scales)

    plan = check_on(*LOOP, step, np.ones(length, np.float32), batch)
    assert not any("unrolled" in note for note in plan.notes)


@pytest.mark.parametrize(
    "scale",
    [
        lambda total, count: total / count,
        lambda total, count: total * (1 / count),
        lambda total, count: total * lax.rsqrt(count) * 2,
        lambda total, count: total * count**-1,
        lambda total, count: total / 0.0,
    ],
)
@pytest.mark.parametrize("layout", [({"dp": 4}, [DP]), LOOP], ids=["devices", "time"])
def test_a_sum_over_zero_is_infinite_and_not_nan(scale, layout):
    batch = np.zeros((8, 2), np.float32)
    batch[0], batch[-1] = 3, -1

    def step(count, batch):
        return jnp.clip(scale(batch.sum(0), count).mean(), -1, 1)

    check_on(*layout, step, np.float32(0), batch)


def test_a_float16_term_is_not_scaled_alone():
    batch = np.zeros((8, 2), np.float16)
    batch[0], batch[-1] = 40000, -39968
    check_on({"dp": 4}, [DP], lambda batch: (batch.sum(0) * 4).sum(), batch)


@pytest.mark.parametrize(
    "weigh",
    [
        lambda grads, mask: grads / 4,
        lambda grads, mask: grads * mask.sum(),
        lambda grads, mask: grads / jnp.maximum(mask.sum(), 1),
        lambda grads, mask: grads / jnp.clip((mask > 0).sum(), 1),
        lambda grads, mask: grads / ((mask > 0).sum() + 1e-6),
    ],
)
def test_a_loop_that_weighs_its_gradients_still_reduces_them_once(weigh):
    def step(w, masks, batch):
        def add(total, mask):
            grads = jax.grad(lambda w: jnp.sin(batch @ w * mask).sum())(w)
            return total + weigh(grads, mask), None

        return lax.scan(add, jnp.zeros_like(w), masks)[0]

    plan = plan_on({"dp": 2}, [DP], step, shaped(64, 64), normal(4, 64), shaped(8, 64))
    assert compiled_bytes(plan, "all-reduce") == 64 * 64 * 4


def test_scanned_layers_in_mixed_precision_reduce_once_a_step():
    def loss(stack, x):
        layer = jax.checkpoint(lambda h, w: (jnp.tanh(h @ w.astype(h.dtype)), None))
        return lax.scan(layer, x, stack)[0].sum()

    args = shaped(2, 64, 64), shaped(16, 64, dtype="bfloat16")
    plan = plan_on({"dp": 2}, [DP, ash.Microbatch(4)], jax.grad(loss), *args)
    assert compiled_bytes(plan, "all-reduce") == 2 * 64 * 64 * 4
