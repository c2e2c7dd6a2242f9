"""ContextParallel: attention, and whatever else looks along the sequence."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autoshard as ash
from tests.passes.small_models import (
    cross_entropy,
    decoder,
    decoder_loss,
    decoder_weights,
    planned,
    split_dims,
    text,
    trained,
    weights,
)
from tests.support import DP, compiled_traffic, integers, largest_buffer, normal

CP, MESH = ash.ContextParallel("cp"), {"cp": 4}
ROWS, LENGTH = 2, 32
QUERIES = ROWS * LENGTH * 16 * 4  # Their bytes; keys are as many times fewer as their heads.
BATCH = text(ROWS, LENGTH)


def kinds(plan):
    return {c.kind for c in plan.collectives}


def test_many_heads_are_exchanged_for_the_sequence():
    plan = trained(decoder_loss, decoder_weights(), BATCH, MESH, CP)
    traffic = compiled_traffic(plan)
    assert set(traffic) == {"all-to-all", "all-reduce"}
    assert traffic["all-to-all"].bytes == 8 * QUERIES // 4
    assert largest_buffer(plan.compile()[0]) == ROWS * 4 * LENGTH * LENGTH // 4
    assert plan.placements["batch.tokens"].spec == P(None, "cp")


def test_few_keys_are_gathered_before_they_are_repeated():
    plan = trained(decoder_loss, decoder_weights(kv=4), BATCH, MESH, CP)
    traffic = compiled_traffic(plan)
    assert set(traffic) == {"all-gather", "reduce-scatter", "all-reduce"}
    assert traffic["all-gather"].bytes == 2 * QUERIES // 4
    assert traffic["reduce-scatter"].sent == traffic["all-gather"].sent
    assert largest_buffer(plan.compile()[0]) == ROWS * 4 * LENGTH * LENGTH // 4


@pytest.mark.parametrize(("kv_heads", "kind"), [(4, "all-to-all"), (1, "all-gather")])
def test_jaxs_own_attention(kv_heads, kind):
    def loss_fn(params, batch):
        q, k, v = ((batch @ w).reshape(ROWS, LENGTH, -1, 4) for w in params)
        return jnp.mean(jax.nn.dot_product_attention(q, k, v, is_causal=True) ** 2)

    params = weights((16, 16), *[(16, 4 * kv_heads)] * 2)
    plan = planned(loss_fn, params, normal(ROWS, LENGTH, 16), MESH, CP)
    assert kinds(plan) - {"all-reduce", "reduce-scatter"} == {kind}
    assert max(c.bytes for c in plan.collectives) <= QUERIES // 4


def packed_loss(params, batch):
    """Documents packed into rows, with positions that restart, and a weight for each row."""
    ids, places = batch["documents"], jnp.arange(LENGTH)
    mask = (ids[:, :, None] == ids[:, None, :]) & (places[:, None] >= places)
    starts = lax.cummax(jnp.where(ids != jnp.roll(ids, 1, 1), places, 0), axis=1)
    logits = decoder(params, (batch["tokens"] + places - starts) % 64, mask[:, None])
    losses = optax.softmax_cross_entropy_with_integer_labels(
        logits, jnp.roll(batch["tokens"], -1, 1)
    )
    return jnp.mean(losses * batch["weight"][:, None])


@pytest.mark.parametrize("kv", [4, pytest.param(16, marks=pytest.mark.slow)])
def test_positions_and_masks_of_packed_documents(kv):
    documents = np.sort(integers(3, ROWS, LENGTH))
    batch = {"tokens": BATCH["tokens"], "documents": documents, "weight": normal(ROWS)}
    plan = trained(packed_loss, decoder_weights(kv=kv), batch, MESH, CP)
    assert plan.placements["batch.weight"].spec == P()
    assert not any("bool" in c.reason for c in plan.collectives)


def test_one_more_token_than_the_length_is_split_after_the_shift():
    def loss_fn(params, batch):
        return cross_entropy(decoder(params, batch[:, :-1]), batch[:, 1:])

    plan = planned(loss_fn, decoder_weights(), integers(64, ROWS, LENGTH + 1), MESH, CP)
    assert plan.placements["batch"].spec == P()
    assert plan.sent_bytes == planned(decoder_loss, decoder_weights(), BATCH, MESH, CP).sent_bytes


@pytest.mark.parametrize("rows", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_shifted_logits_are_not_gathered(rows):
    def loss_fn(params, batch):
        return cross_entropy((params[0][batch] @ params[1])[:, :-1], batch[:, 1:])

    plan = trained(loss_fn, weights((64, 8), (8, 64)), integers(64, rows, LENGTH), MESH, CP)
    assert largest_buffer(plan.compile()[0]) <= rows * LENGTH * 64 // 4
    assert "all-gather" not in kinds(plan)


@pytest.mark.slow
def test_convolutions_and_recurrences_along_the_sequence():
    def loss_fn(params, batch):
        numbers = ("NWC", "WIO", "NWC")
        x = lax.conv_general_dilated(
            batch @ params[0], params[1], (1,), [(2, 0)], None, None, numbers
        )
        _, states = lax.scan(
            lambda h, x: (jnp.tanh(h @ params[2] + x),) * 2, x[:, 0], x.swapaxes(0, 1)
        )
        return jnp.mean((states.swapaxes(0, 1) + jnp.cumsum(x, 1)) ** 2)

    for rows in (2, 4):
        trained(loss_fn, weights((8, 8), (3, 8, 8), (8, 8)), normal(rows, 8, 8) / 4, MESH, CP)


def test_features_in_the_same_dimension_are_left_whole():
    def loss_fn(params, batch):
        pooled = jnp.tanh(batch["x"] @ params[0]).mean(1)
        return optax.softmax_cross_entropy(pooled @ params[1], batch["classes"]).mean()

    batch = {"x": normal(2, 8, 4), "classes": np.eye(2, 12, dtype=np.float32)}
    plan = planned(loss_fn, weights((4, 16), (16, 12)), batch, MESH, CP)
    assert [s.spec for s in plan.shardings[1].values()] == [P(), P(None, "cp", None)]


def test_another_dimension_can_be_the_sequence():
    def loss_fn(params, batch):
        return jnp.mean(jnp.tanh(jnp.einsum("bct,cd->btd", batch, params[0])))

    plan = planned(
        loss_fn, weights((3, 5)), normal(2, 3, 8), MESH, ash.ContextParallel("cp", dim=-1)
    )
    assert plan.placements["batch"].spec == P(None, None, "cp")
    assert kinds(plan) == {"all-reduce"}


def test_a_length_that_the_model_makes_uneven_is_padded():
    def loss_fn(params, batch):
        pooled = lax.reduce_window(batch, 0.0, lax.add, (1, 2, 1), (1, 1, 1), "VALID")
        return jnp.mean(jnp.tanh(pooled @ params[0]))

    plan = trained(loss_fn, weights((4, 4)), normal(3, 8, 4), MESH, CP)
    assert any("test_context.py" in note and "from 7 to 8" in note for note in plan.notes)
    assert "f32[3,2,4]" in plan.compile()[0].as_text()


@pytest.mark.parametrize(
    ("batch", "strategies", "message"),
    [
        (BATCH, [ash.ContextParallel("cp", dim=2)], r"no sequence in dimension 2.*\(2, 32\)"),
        (BATCH, [CP, ash.TensorParallel("cp")], "two conflicting roles"),
    ],
)
def test_mistakes_are_refused(batch, strategies, message):
    with pytest.raises(ash.ShardingError, match=message):
        planned(decoder_loss, decoder_weights(), batch, MESH, *strategies)


def test_fsdp_may_share_the_axis():
    mesh, fsdp = {"cp": 4, "dp": 2}, ash.FSDP(("dp", "cp"))
    plan = planned(decoder_loss, decoder_weights(), BATCH, mesh, CP, fsdp)
    assert plan.placements["batch.tokens"].spec == P("dp", "cp")
    assert plan.placements["params.table"].spec == P(("dp", "cp"), None)
    assert max(c.bytes for c in plan.collectives if c.kind == "all-reduce") == 4


COMBINED = {
    "jit": ({"dp": 2, "cp": 4}, [DP], {"lowering": "jit"}),
    "fsdp": ({"dp": 2, "cp": 4}, [ash.FSDP(("cp", "dp"))], {}),
    "tensor": ({"tp": 2, "cp": 4}, [ash.TensorParallel("tp", sequence=True)], {}),
    "microbatch": (MESH, [ash.FSDP("cp"), ash.Microbatch(2)], {}),
    "pipeline": ({"pp": 2, "cp": 4}, [ash.FSDP("cp"), ash.Pipeline("pp")], {}),
}


@pytest.mark.slow
@pytest.mark.parametrize(("kv", "scanned"), [(4, False), (16, True)])
@pytest.mark.parametrize("name", COMBINED)
def test_with_other_strategies(name, kv, scanned):
    mesh, others, options = COMBINED[name]
    params = decoder_weights(2, kv=kv, scanned=scanned)
    plan = trained(decoder_loss, params, text(4, 16), mesh, CP, *others, **options)
    assert not any(",16,16]" in c.reason and "[4,4," in c.reason for c in plan.collectives)
    assert (split_dims(plan, "cp")["table"] is None) == (name in ("jit", "tensor"))


@pytest.mark.slow
@pytest.mark.parametrize("kv", [4, 16])
def test_several_context_axes(kv):
    strategy = ash.ContextParallel(("b", "a"))
    plan = trained(decoder_loss, decoder_weights(kv=kv), BATCH, {"a": 2, "b": 2}, strategy)
    assert largest_buffer(plan.compile()[0]) == ROWS * 4 * LENGTH * LENGTH // 4
