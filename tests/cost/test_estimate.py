"""The cost model against XLA:CPU's own figures, and against cases worked out by hand."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import autoshard as ash
from benchmarks.workloads import costs
from tests.support import DP, MEGATRON, Stack, state_maker, train_step

DIM, HIDDEN, LAYERS = 1024, 4096, 4
WEIGHTS = 4 * LAYERS * (2 * DIM * HIDDEN + DIM + HIDDEN)
IDEAL = ash.Hardware(
    "ideal",
    flops=1e14,
    efficiency=1.0,
    memory_bytes="80GB",
    memory_bandwidth=1e20,
    link_bandwidth=1e20,
    latency=0,
    kernel_seconds=0,
    platform="tpu",
)


class Recomputed(Stack):
    def __call__(self, x):
        for block in self.blocks:
            x = nnx.remat(type(block).__call__)(block, x)
        return x


def array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def plan(shape, *strategies, rows=8192, model=Stack, chip="h100", donate=(0, 1), **options):
    mesh = ash.make_mesh(shape, chip and ash.virtual_devices(chip, 8))
    make_state = state_maker(model, optax.adam(1e-3), layers=LAYERS, dim=DIM, hidden=HIDDEN)
    step = ash.parallelize(mesh, *strategies, donate_argnums=donate, **options)(train_step)
    return step.plan(*nnx.eval_shape(make_state), {"x": array(rows, DIM), "y": array(rows, DIM)})


def plan_on_one(function, *args, **options):
    mesh = ash.make_mesh({"x": 1}, ash.virtual_devices(IDEAL, 1))
    return ash.parallelize(mesh, **options)(function).plan(*args)


@pytest.mark.parametrize(
    ("shape", "strategies"),
    [
        pytest.param({"dp": 8}, [DP], marks=pytest.mark.slow),
        pytest.param({"dp": 2, "tp": 4}, [DP, MEGATRON], marks=pytest.mark.slow),
        ({"dp": 8}, [ash.FSDP("dp")]),
    ],
)
def test_peak_bytes_is_near_the_cpu_compilers(shape, strategies):
    planned = plan(shape, *strategies, chip=None)
    assert planned.peak_bytes == pytest.approx(costs.memory(planned.compile()[0])["total"], rel=0.2)


def test_state_is_counted_by_kind():
    whole, sharded = (
        plan({"dp": 8}, s, rows=64, chip="tpu-v5p").memory for s in (DP, ash.FSDP("dp"))
    )
    assert whole.parameters == WEIGHTS and whole.gathered_weights == 0
    assert whole.optimizer_state == pytest.approx(2 * WEIGHTS, abs=16)
    assert whole.gradients == pytest.approx(WEIGHTS, rel=0.15)
    assert sharded.parameters == WEIGHTS // 8
    assert 0 < sharded.gathered_weights < 0.6 * WEIGHTS


def test_state_that_is_not_donated_is_held_twice():
    kept, donated = (plan({"dp": 8}, DP, rows=64, donate=d).memory for d in ((), (0, 1)))
    assert kept.parameters == 2 * donated.parameters
    assert kept.optimizer_state == pytest.approx(2 * donated.optimizer_state, abs=16)


def test_remat_trades_time_for_memory():
    kept, redone = (
        plan({"dp": 8}, DP, rows=2**17, model=m, chip=None) for m in (Stack, Recomputed)
    )
    assert redone.memory.activations < 0.75 * kept.memory.activations
    assert redone.peak_bytes == pytest.approx(costs.memory(redone.compile()[0])["total"], rel=0.2)
    assert 1.1 < redone.step_seconds / kept.step_seconds < 1.4


def test_an_elementwise_chain_stores_nothing():
    x = array(1024, 1024)
    assert plan_on_one(lambda x: jnp.tanh(2 * x + 1) ** 2, x).peak_bytes == 2 * 4 * 1024**2


def test_a_scan_costs_its_body_each_time_and_holds_it_once():
    def layers(x, stack):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0]

    few, many = (plan_on_one(layers, array(4096, 1024), array(n, 1024, 1024)) for n in (2, 20))
    assert many.step_seconds == pytest.approx(20 * 2 * 4096 * 1024**2 / IDEAL.flops, rel=0.1)
    assert many.peak_bytes - few.peak_bytes == 18 * 4 * 1024**2


def test_a_thin_product_waits_for_memory():
    h100 = ash.Hardware.named("h100")
    planned = plan_on_one(jnp.matmul, array(1, 16_384), array(16_384, 16_384), hardware=h100)
    assert 1 < planned.step_seconds * h100.memory_bandwidth / (4 * 16_384**2) < 1.3


@pytest.mark.parametrize(
    ("precision", "passes"), [("highest", 6), (("default", "highest"), 6), ("BF16_BF16_F32", 1)]
)
def test_the_highest_precision_takes_six_passes_on_a_tpu(precision, passes):
    x = array(1024, 1024)
    planned = plan_on_one(lambda a, b: jnp.matmul(a, b, precision=precision), x, x)
    assert planned.step_seconds == pytest.approx(passes * 2 * 1024**3 / IDEAL.flops)


def test_prefetching_hides_gathers():
    late, early = (plan({"dp": 8}, ash.FSDP("dp", prefetch=n), rows=2**16) for n in (0, 1))
    assert early.step_seconds < late.step_seconds
    assert early.memory.gathered_weights >= late.memory.gathered_weights


def test_a_pipeline_idles_as_the_formula_says():
    pipeline = ash.Pipeline("pp", split="blocks", microbatches=8)
    staged = plan({"pp": 4, "dp": 2}, DP, pipeline, rows=2**19, hardware=IDEAL)
    flat = plan({"dp": 8}, DP, rows=2**19, hardware=IDEAL)
    assert staged.step_seconds / flat.step_seconds == pytest.approx((8 + 4 - 1) / 8, rel=0.1)


def test_1f1b_holds_fewer_micro_batches_than_gpipe():
    def activations(schedule):
        pipeline = ash.Pipeline("pp", split="blocks", microbatches=16, schedule=schedule)
        return plan({"pp": 2, "dp": 4}, DP, pipeline, rows=2**17).memory.activations

    assert activations("1f1b") < 0.4 * activations("gpipe")


def test_tokens_are_counted_only_in_text():
    def embed(table, batch):
        return table[batch].sum()

    mesh = ash.make_mesh({"dp": 8}, ash.virtual_devices("h100", 8))
    text = ash.parallelize(mesh, DP)(embed).plan(array(64, 8), array(16, 32, dtype=jnp.int32))
    assert text.tokens_per_second == pytest.approx(16 * 32 / text.step_seconds)
    assert plan({"dp": 8}, DP).tokens_per_second is None


def test_calibration_describes_the_cpu_devices():
    hardware = ash.calibrate()
    assert hardware.platform == "cpu" and 1e7 < hardware.flops < 1e14
    assert plan({"dp": 8}, DP, chip=None, hardware=hardware).hardware is hardware
