"""One file adds a strategy. One with no handler is refused."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import autoshard as ash
from autoshard.strategies import AxisStrategy, Strategy
from tests.extensions.toy_strategy import SplitColumns
from tests.support import DP, assert_plan_is_true, check, dp2_tp4, normal


def step(weights, batch):
    gradients = jax.grad(lambda w: jnp.tanh(batch @ w["up"] @ w["down"]).mean())(weights)
    return jax.tree.map(jnp.subtract, weights, gradients)


def test_it_splits_the_weights_and_trains_like_one_device():
    weights = {"up": normal(8, 16) / 4, "down": normal(16, 8) / 4}
    plan = check(step, weights, normal(4, 8), strategies=[SplitColumns("tp"), DP])
    assert plan.placements["weights.down"].spec == P(None, "tp")
    assert "SplitColumns splits it" in plan.explain("weights.down")
    assert_plan_is_true(plan)


@pytest.mark.parametrize(
    ("strategies", "message"),
    [
        ([SplitColumns("pp")], "names the axis 'pp'"),
        ([SplitColumns("dp"), DP], "conflicting roles"),
        ([SplitColumns("dp"), SplitColumns("tp")], "given twice"),
    ],
)
def test_it_is_checked_like_the_others(strategies, message):
    with pytest.raises(ash.ShardingError, match=message):
        ash.parallelize(dp2_tp4(), *strategies)


def test_a_config_names_it(tmp_path):
    (file := tmp_path / "config.yaml").write_text("mesh: {tp: 2}\nstrategies: [SplitColumns: tp]")
    assert ash.load_config(file).strategies == (SplitColumns("tp"),)


def test_a_subclass_with_no_handler_is_an_error():
    @dataclass(frozen=True)
    class Unknown(AxisStrategy):
        pass

    for strategy in (Unknown("tp"), Strategy()):
        with pytest.raises(ash.ShardingError, match=r"no handler.*DataParallel"):
            ash.parallelize(dp2_tp4(), strategy)


def test_a_subclass_of_a_known_strategy_takes_its_handler():
    class Mine(ash.DataParallel):
        pass

    plan = ash.parallelize(dp2_tp4(), Mine("dp"))(lambda batch: batch).plan(normal(4))
    assert plan.placements["batch"].spec == P("dp")
