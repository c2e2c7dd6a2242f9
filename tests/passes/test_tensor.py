"""TensorParallel with no names, and with sequence=True."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec as P

import autoshard as ash
from tests.passes.small_models import (
    decoder,
    decoder_loss,
    decoder_weights,
    planned,
    sgd,
    split_dims,
    text,
    trained,
    weights,
)
from tests.support import DP, check, compiled_traffic, dp2_tp4, integers, normal

TP, SEQUENCE = ash.TensorParallel("tp"), ash.TensorParallel("tp", sequence=True)
MESH = {"dp": 2, "tp": 4}
MEGATRON = [1, 1, 1, 0, 1, 0]
ACTIVATION = 4 * 8 * 16 * 4  # Bytes between the decoder's layers, on one of two replicas.


def over(plan, axis, least=0):
    return [c for c in plan.collectives if c.axes == (axis,) and c.bytes >= least]


def chain_loss(params, batch):
    for weight in params:
        batch = jnp.tanh(batch @ weight)
    return jnp.mean(batch**2)


def test_a_decoder_gets_megatrons_split():
    plan = trained(decoder_loss, decoder_weights(), text(), MESH, DP, TP)
    assert split_dims(plan, "tp") == {"table": 0, "layers": [MEGATRON]}
    assert set(compiled_traffic(plan)) == {"all-reduce"}
    assert [c.bytes for c in over(plan, "tp", ACTIVATION)] == [ACTIVATION] * 6


def test_scanned_layers_are_split_behind_their_stack():
    plan = planned(decoder_loss, decoder_weights(4, scanned=True), text(), MESH, DP, TP)
    assert split_dims(plan, "tp")["layers"] == [dim + 1 for dim in MEGATRON]
    assert {c.kind for c in plan.collectives} == {"all-reduce"}


def test_inference_with_no_batch_axis_gets_the_same_split():
    plan = ash.parallelize(dp2_tp4(), TP)(decoder).plan(decoder_weights(2), text()["tokens"])
    assert split_dims(plan, "tp")["layers"] == [MEGATRON] * 2


def test_a_chain_of_equal_layers_alternates():
    plan = planned(chain_loss, weights(*[(16, 16)] * 8), normal(8, 16), MESH, DP, TP)
    assert split_dims(plan, "tp") == [1, 0] * 4


def test_the_narrow_side_is_the_one_that_travels():
    shapes = [(64, 16), (16, 64), (64, 16), (16, 64), (64, 16)]
    plan = planned(chain_loss, weights(*shapes), normal(8, 64), MESH, DP, TP)
    assert split_dims(plan, "tp")[1:] == [1, 0, 1, 0]


def test_transposed_kernels_are_read_from_their_products():
    def loss_fn(params, batch):
        return jnp.mean((batch + jnp.tanh(batch @ params[0].T) @ params[1].T) ** 4)

    plan = planned(loss_fn, weights((64, 16), (16, 64)), normal(8, 16), MESH, DP, TP)
    assert split_dims(plan, "tp") == [0, 1]


def test_convolutions_are_split_by_channels():
    def loss_fn(params, batch):
        def conv(x, w):
            return lax.conv_general_dilated(
                x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
            )

        return jnp.mean((batch + conv(jnp.tanh(conv(batch, params[0])), params[1])) ** 2)

    params = [w / 3 for w in weights((3, 3, 8, 16), (3, 3, 16, 8))]
    plan = trained(loss_fn, params, normal(4, 4, 4, 8), MESH, DP, TP)
    assert split_dims(plan, "tp") == [3, 2]
    assert set(compiled_traffic(plan)) == {"all-reduce"}


@pytest.mark.parametrize(
    "cell",
    [nn.GRUCell, *(pytest.param(c, marks=pytest.mark.slow) for c in (nn.OptimizedLSTMCell,))],
)
def test_recurrent_cells_are_split_and_never_gathered(cell):
    model, batch = nn.RNN(cell(32)), normal(2, 3, 32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), batch)
    params = jax.tree.map(lambda leaf: normal(*leaf.shape) / 6, shapes)
    plan = trained(lambda p, x: jnp.mean(model.apply(p, x) ** 2), params, batch, MESH, DP, TP)
    assert all("tp" in s.spec for name, s in plan.placements.items() if name.endswith("kernel"))
    assert max(c.bytes for c in over(plan, "tp")) < 32 * 32 * 4


def test_a_table_with_an_odd_vocabulary_is_split_by_features_and_its_rows_gathered():
    def loss_fn(params, batch):
        x = params[0][batch]
        return jnp.mean((x + jnp.tanh(x / x.std(-1, keepdims=True) @ params[1]) @ params[2]) ** 2)

    params = weights((101, 16), (16, 64), (64, 16))
    plan = trained(loss_fn, params, integers(101, 8, 4), MESH, DP, TP)
    assert split_dims(plan, "tp") == [1, 1, 0]
    assert compiled_traffic(plan)["all-gather"].count == 1


def test_low_rank_adapters_are_not_split_on_their_rank():
    def loss_fn(params, batch):
        up, a, b, down = params
        return jnp.mean((batch + jnp.tanh(batch @ up + batch @ a @ b) @ down) ** 2)

    params = weights((256, 1024), (256, 4), (4, 1024), (1024, 256))
    plan = planned(loss_fn, params, normal(8, 256), MESH, DP, TP)
    assert split_dims(plan, "tp") == [1, None, 1, 0]


def test_annotations_are_honoured_and_the_rest_is_chosen_to_suit():
    params, batch = weights(*[(16, 16)] * 5), normal(8, 16)
    row_first = planned(chain_loss, params, batch, MESH, DP, TP, ash.TensorParallel("tp", row="0"))
    assert split_dims(row_first, "tp") == [0, 1, 0, 1, 0]
    whole = planned(chain_loss, params, batch, MESH, DP, TP, ash.Place({"1": P()}))
    assert [dim is None for dim in split_dims(whole, "tp")] == [False, True, False, False, False]


@pytest.mark.parametrize(
    ("spec", "expected"), [(("dp", None), P("dp", "tp")), (("tp",), P("tp", None))]
)
def test_metadata_binds_only_if_it_knows_the_axis(spec, expected):
    init = nnx.with_partitioning(nnx.initializers.zeros, spec)
    with jax.set_mesh(dp2_tp4()):
        model = nnx.eval_shape(lambda: nnx.Linear(16, 64, kernel_init=init, rngs=nnx.Rngs(0)))
    plan = ash.parallelize(dp2_tp4(), TP)(lambda model, x: model(x)).plan(model, normal(8, 16))
    assert plan.placements["model.kernel"].spec == expected


def test_later_signatures_keep_the_first_choice():
    step = ash.parallelize(dp2_tp4(), ash.FSDP("dp"), TP)(sgd(decoder_loss))
    first, second = (step.plan(decoder_weights(), text(*size)) for size in ((8, 8), (2, 64)))
    assert first.shardings[0] == second.shardings[0]


def test_the_choice_can_be_written_out_and_reproduces_the_plan():
    step = ash.parallelize(dp2_tp4(), DP, TP)(sgd(decoder_loss))
    args = decoder_weights(3), text()
    specs = {name: sharding.spec for name, sharding in step.plan(*args).placements.items()}
    place = ash.Place(
        {
            name: {"tp": ash.Shard(list(spec).index("tp"))}
            for name, spec in specs.items()
            if "tp" in spec
        }
    )
    assert place.placements["params.table"] == {"tp": ash.Shard(0)}
    again = planned(decoder_loss, *args, MESH, DP, place)
    assert again.placements == step.plan(*args).placements
    assert again.sent_bytes == step.plan(*args).sent_bytes


def test_weights_that_are_not_worth_padding_are_reported():
    batch = normal(8, 3)
    with pytest.raises(ash.ShardingError, match=r"no dimension of params.0, \(3, 3\).*by 4"):
        planned(chain_loss, weights((3, 3)), batch, MESH, TP)
    plan = planned(chain_loss, weights((3, 3), (3, 8)), batch, MESH, TP)
    assert any("leaves a weight whole" in note and "params.0" in note for note in plan.notes)
    with pytest.raises(ash.ShardingError, match="sequence must be True or False"):
        ash.TensorParallel("tp", sequence="yes")


NAMED = ash.TensorParallel(
    "tp",
    column=[f"layers.*.{i}" for i in (0, 1, 2, 4)],
    row=["layers.*.3", "layers.*.5"],
    vocab="table",
    sequence=True,
)


@pytest.mark.parametrize("strategy", [SEQUENCE, pytest.param(NAMED, marks=pytest.mark.slow)])
def test_sequence_turns_each_all_reduce_into_a_scatter_and_a_gather(strategy):
    plan = trained(decoder_loss, decoder_weights(), text(), MESH, DP, strategy)
    traffic = compiled_traffic(plan)
    assert traffic["reduce-scatter"].count == traffic["all-gather"].count == 6
    assert traffic["all-gather"].bytes == 6 * ACTIVATION
    assert not [c for c in over(plan, "tp", ACTIVATION) if c.kind == "all-reduce"]
    assert (
        plan.sent_bytes == planned(decoder_loss, decoder_weights(), text(), MESH, DP, TP).sent_bytes
    )


@pytest.mark.parametrize(("rows", "length", "scatters"), [(8, 7, 6), (2, 7, 0)])
def test_a_sequence_that_does_not_divide_splits_rows_or_nothing(rows, length, scatters):
    plan = planned(decoder_loss, decoder_weights(), text(rows, length), MESH, DP, SEQUENCE)
    assert sum(c.kind == "reduce-scatter" for c in plan.collectives) == scatters


def test_dropout_between_layers_draws_one_devices_mask():
    def layer(params, batch):
        y = jnp.tanh(batch @ params[0]) @ params[1]
        return (batch + y * jax.random.bernoulli(jax.random.key(1), 0.5, y.shape)).max(-1)

    plan = check(layer, weights((8, 32), (32, 8)), normal(2, 4, 8), strategies=(DP, SEQUENCE))
    assert set(compiled_traffic(plan)) == {"reduce-scatter"}


COMBINED = {
    "jit": (MESH, [DP], {"lowering": "jit"}),
    "fsdp": (MESH, [ash.FSDP("dp")], {}),
    "microbatch": (MESH, [ash.FSDP("dp"), ash.Microbatch(2)], {}),
    "pipeline": ({"pp": 2, "dp": 2, "tp": 2}, [ash.FSDP("dp"), ash.Pipeline("pp")], {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize("strategy", [TP, SEQUENCE])
@pytest.mark.parametrize("name", COMBINED)
def test_with_other_strategies(name, strategy, scanned):
    mesh, others, options = COMBINED[name]
    params = decoder_weights(2, scanned=scanned)
    plan = trained(decoder_loss, params, text(), mesh, strategy, *others, **options)
    assert None not in jax.tree.leaves(split_dims(plan, "tp"), lambda dim: dim is None)


@pytest.mark.slow
def test_several_tensor_axes():
    strategy = ash.TensorParallel(("b", "a"), sequence=True)
    plan = trained(decoder_loss, decoder_weights(), text(), {"a": 2, "b": 2}, strategy)
    assert plan.placements["params.layers.0.4"].spec == P(None, ("b", "a"))
    assert np.all([c.bytes < 2 * ACTIVATION for c in plan.collectives if c.kind == "all-reduce"])
