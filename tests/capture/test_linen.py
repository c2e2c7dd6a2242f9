import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn
from flax.training.train_state import TrainState
from jax.sharding import PartitionSpec as P

import autoshard as ash
from tests.support import DP, MEGATRON, assert_same, check, dp2_tp4, normal

X = normal(16, 8)
TX = optax.sgd(0.1, momentum=0.9)


class Net(nn.Module):
    up_init: nn.initializers.Initializer = nn.initializers.normal()

    @nn.compact
    def __call__(self, x):
        hidden = jnp.tanh(nn.Dense(32, kernel_init=self.up_init, name="up")(x))
        hidden = nn.with_logical_constraint(hidden, ("batch", "hidden"))
        return nn.Dense(8, name="down")(hidden)


def make_state(net):
    return TrainState.create(
        apply_fn=net.apply, params=net.init(jax.random.key(0), X)["params"], tx=TX
    )


def step(state, x):
    grads = jax.grad(lambda params: state.apply_fn({"params": params}, x).var())(state.params)
    return state.apply_gradients(grads=grads)


def test_paths_are_relative_to_params():
    megatron = ash.TensorParallel("tp", column="up", row="down")
    plan = check(step, make_state(Net()), X, strategies=(DP, megatron))
    assert plan.placements["state.opt_state.0.trace.up.bias"].spec == P("tp")
    assert {c.module for c in plan.collectives if c.axes == ("tp",)} == {"down"}


@pytest.mark.parametrize(
    ("box", "name"), [(nn.with_partitioning, "tp"), (nn.with_logical_partitioning, "hidden")]
)
def test_boxes_are_annotations_and_no_part_of_paths(box, name):
    net = Net(box(nn.initializers.normal(), (None, name)))
    expected = jax.jit(step)(make_state(net), X)
    parallel = ash.parallelize(dp2_tp4(), DP)(step)
    with nn.logical_axis_rules([("batch", "dp"), ("hidden", "tp")]):
        (state,) = parallel.init(lambda: (make_state(net),), X)
        plan = parallel.plan(state, X)
        assert_same(parallel(state, X), expected)
    assert plan.placements["state.params.up.kernel"].spec == P(None, "tp")
    assert plan.placements["state.params.down.kernel"].spec == P("tp", None)
    assert {c.kind for c in plan.collectives} == {"all-reduce"}


def test_placing_a_modules_output():
    plan = check(
        step, make_state(Net()), X, strategies=(DP, ash.Place(outputs={"up": P("dp", "tp")}))
    )
    assert plan.placements["state.params.up.kernel"].spec == P(None, "tp")


def test_attention_and_recurrent_layers():
    class Mixed(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.MultiHeadDotProductAttention(4, name="attention")(x)
            return nn.RNN(nn.LSTMCell(8))(x)

    x, net = normal(4, 6, 8), Mixed()
    heads = ash.TensorParallel(
        "tp", column=["attention.query", "attention.key", "attention.value"], row="attention.out"
    )
    gradient = jax.grad(lambda variables, x: net.apply(variables, x).sum())
    plan = check(
        gradient, jax.jit(net.init)(jax.random.key(0), x), x, strategies=(DP, heads), strict=True
    )
    assert plan.placements["variables.params.attention.query.kernel"].spec == P(None, "tp", None)
    assert {(c.kind, c.count) for c in plan.collectives} == {("all-reduce", 1)}


def test_a_pattern_cannot_reach_closed_over_weights():
    net = Net()
    variables = net.init(jax.random.key(0), X)
    with pytest.raises(ash.ShardingError, match="pass the model"):
        ash.parallelize(dp2_tp4(), DP, MEGATRON)(lambda x: net.apply(variables, x))(X)
