import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec as P

import autoshard as ash
from tests.support import (
    DP,
    MEGATRON,
    Stack,
    assert_plan_is_true,
    check,
    dp2_tp4,
    dp8,
    normal,
    regression_batch,
    state_maker,
    train_step,
)


def abstract_plan(layers=3, **options):
    state = nnx.eval_shape(state_maker(Stack, layers=layers))
    return ash.parallelize(dp2_tp4(), DP, MEGATRON, **options)(train_step).plan(
        *state, regression_batch()
    )


def test_planning_allocates_nothing_and_names_every_leaf():
    before = {id(array) for array in jax.live_arrays()}
    plan = abstract_plan()
    assert {id(array) for array in jax.live_arrays()} <= before
    assert plan.placements["optimizer.opt_state.0.trace.blocks.2.up.kernel"].spec == P(None, "tp")
    model, _, batch = plan.shardings
    assert model.blocks[1].down.kernel.get_value() == plan.placements["model.blocks.1.down.kernel"]
    assert batch["x"].spec == P("dp", None)
    assert_plan_is_true(plan)


def test_a_collective_says_where_it_comes_from():
    first = abstract_plan().collectives[0]
    assert (first.kind, first.axes, first.bytes, first.count) == (
        "all-reduce",
        ("tp",),
        8 * 8 * 4,
        1,
    )
    assert first.module == "blocks.0.down"
    file, line = first.source.rsplit(":", 1)
    with open(file) as source:
        assert "self.down(" in source.readlines()[int(line) - 1]


def test_the_text_folds_repeated_layers():
    text = str(abstract_plan(layers=12))
    assert "model.blocks.*.up.kernel (x12)" in text
    assert "Batch: batch.x, batch.y" in text
    assert len(text.splitlines()) == len(str(abstract_plan()).splitlines())


def test_the_jit_lowering_only_predicts():
    plan = abstract_plan(lowering="jit")
    assert all(collective.predicted for collective in plan.collectives)
    assert "predicted" in str(plan)


def test_users_names_stay_text():
    plan = ash.parallelize(dp8(), DP)(lambda batch: None).plan({"<b>\x1b[31m": normal(8)})
    assert "\x1b" not in str(plan)
    assert "&lt;b&gt;" in plan._repr_html_()


@pytest.mark.parametrize(
    "loop",
    [
        lambda f, x: lax.fori_loop(0, 5, lambda _, x: f(x), x),
        lambda f, x: lax.while_loop(lambda c: c[0] < 5, lambda c: (c[0] + 1, f(c[1])), (0, x))[1],
    ],
)
def test_collectives_in_loops_count_each_iteration(loop):
    plan = check(lambda x: loop(lambda x: jnp.sin(x - x.mean(0)), x), normal(8, 4))
    assert [collective.count for collective in plan.collectives] == [5]
    assert_plan_is_true(plan)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.int8, bool])
def test_traffic_in_narrow_dtypes(dtype):
    def step(x):
        return x.max(0), jnp.sort(x, 0), lax.dot_general(x, x, (((0,), (0,)), ((), ())))

    assert_plan_is_true(check(step, (normal(8, 64) > 0).astype(dtype)))
