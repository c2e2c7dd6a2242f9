"""State as other libraries keep it gets the same units, shards and cuts as Flax's."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import lax
from jax.sharding import PartitionSpec as P

import autoshard as ash
from tests.support import (
    DP,
    check_on,
    compiled_bytes,
    held_share,
    integers,
    normal,
    plan_on,
    sgd,
    shaped,
)

FSDP, X = ash.FSDP("dp"), normal(8, 8)
END = ash.SplitPoint.END


def in_order(weights, x):
    """The loss of a model whose leaves, as they flatten, are kernel, bias, kernel and so on."""
    for leaf in jax.tree.leaves(weights):
        x = jnp.tanh(x @ leaf) if leaf.ndim > 1 else x + leaf
    return (x**2).mean()


def dense():
    return {"a_kernel": shaped(8, 8), "bias": shaped(8)}


def gathered_units(plan):
    reasons = (c.reason for c in plan.collectives if c.reason.startswith("FSDP gathers "))
    return [reason.split()[2].rstrip(",") for reason in reasons]


@pytest.mark.parametrize(
    ("state", "units"),
    [
        (({"layers": [dense(), dense()]}, ()), ["0.layers.0", "0.layers.1"]),
        (({"a": dense(), "b": dense()}, ()), ["0.a", "0.b"]),
        (([dense(), dense()], [dense(), dense()]), ["0.0", "0.1", "1.0", "1.1"]),
        (([shaped(8, 8), shaped(8)] * 2, [shaped(8)]), ["0.0", "0.2", "1"]),
        ([(shaped(8, 8), shaped(8))] * 2, ["0", "1"]),
        (
            {"Encoder_0": {"Block_0": dense(), "Block_1": dense()}},
            ["Encoder_0.Block_0", "Encoder_0.Block_1"],
        ),
        (
            {f"net/{block}/~/{name}": dense() for block in ("block", "block_1") for name in "ab"},
            ["net/block", "net/block_1"],
        ),
    ],
    ids=["tuple", "modules", "two models", "keras", "pairs", "linen", "haiku"],
)
def test_units(state, units):
    plan = plan_on({"dp": 4}, [FSDP], lambda state, x: in_order(state, x), state, X)
    assert gathered_units(plan) == [f"state.{unit}" for unit in units]


def test_state_in_a_tuple_takes_no_more_memory():
    params, batch = {"layers": [{"w": shaped(256, 256)}] * 16}, shaped(8, 256)
    apart = plan_on({"dp": 8}, [FSDP], sgd(in_order), params, batch)
    tupled = plan_on(
        {"dp": 8}, [FSDP], lambda state, x: sgd(in_order)(state, x), (params, ()), batch
    )
    first, second = (p.compile()[0].memory_analysis().temp_size_in_bytes for p in (tupled, apart))
    assert first <= second


def test_a_flat_list_is_cut_between_its_layers():
    state = [shaped(8, 8), shaped(8)] * 4, []
    plan = plan_on({"pp": 2}, [ash.Pipeline("pp")], sgd(in_order), state, X)
    assert [len(stage.parameters) for stage in plan.pipeline.stages] == [4, 4]


HAIKU = {
    f"block_{i}/mlp/~/linear_{j}": {"w": normal(8, 8, seed=i + 2 * j)}
    for i in range(2)
    for j in range(2)
}


@pytest.mark.parametrize(
    "split",
    ["block", {"block_0": END}, {"block_0/mlp": END}, {"block_0/mlp/~/linear_1": END}, None],
)
def test_cuts_may_break_at_a_slash(split):
    plan = plan_on({"pp": 2}, [ash.Pipeline("pp", split=split)], sgd(in_order), HAIKU, X)
    assert set(plan.pipeline.stages[0].parameters) == {
        f"params.{key}.w" for key in HAIKU if "k_0" in key
    }


@pytest.mark.parametrize(
    ("pattern", "count"),
    [("block_1", 2), ("*/mlp/~/linear_0", 2), ("**.linear_1.w", 2), ("*.w", 4)],
)
def test_patterns_may_break_at_a_slash(pattern, count):
    place = ash.Place({pattern: P("tp")})
    plan = plan_on({"tp": 2}, [place], lambda params: jax.tree.map(jnp.sin, params), HAIKU)
    assert list(plan.placements) == [f"params.{key}.w" for key in HAIKU]
    assert sum(s.spec == P("tp", None) for s in plan.placements.values()) == count


def test_units_may_break_at_a_slash():
    plan = plan_on(
        {"dp": 2}, [ash.FSDP("dp", units="*/mlp")], lambda p, x: in_order(p, x), HAIKU, X
    )
    assert gathered_units(plan) == ["p.block_0/mlp", "p.block_1/mlp"]


def test_the_layers_of_two_models_are_cut_evenly():
    def step(generator, critic, x):
        def loss(g, c):
            fake = x
            for block in g["blocks"]:
                fake = jnp.tanh(fake @ block["w"])
            return in_order(c, fake)

        return jax.tree.map(
            jnp.subtract, (generator, critic), jax.grad(loss, (0, 1))(generator, critic)
        )

    models = [{"blocks": [{"w": normal(8, 8, seed=i + j) / 3} for i in range(2)]} for j in (0, 2)]
    plan = check_on({"pp": 2}, [ash.Pipeline("pp", split="blocks")], step, *models, X)
    assert held_share(plan, ".w", (8, 8)) == 1 / 2


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32])
@pytest.mark.parametrize(("axis", "strategy"), [("dp", FSDP), ("pp", ash.Pipeline("pp"))])
def test_frozen_integer_weights_are_split(dtype, axis, strategy):
    def step(frozen, scales, x):
        def loss(scales):
            return in_order(
                [q.astype(np.float32) * s / 99 for q, s in zip(frozen, scales, strict=True)], x
            )

        return jax.grad(loss)(scales)

    frozen = [integers(20 + i, 8, 8).astype(dtype) for i in range(2)]
    plan = check_on({axis: 2}, [strategy], step, frozen, [normal(8)] * 2, X)
    assert held_share(plan, "frozen", (8, 8)) == 1 / 2


@pytest.mark.parametrize("spec", [("a", None), (None, "b")])
def test_fsdp_adds_the_axes_that_metadata_leaves_out(spec):
    class Model(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.asarray(normal(8, 8)), out_sharding=spec, eager_sharding=False)

    def step(model, batch):
        return model.w[...] - jax.grad(in_order)(model.w[...], batch)

    plan = check_on({"a": 2, "b": 4}, [ash.FSDP(("a", "b"))], step, Model(), X)
    assert held_share(plan, "model.w", (8, 8)) == 1 / 8


def indexed(params, x):
    return sum(jnp.tanh(x @ params["w"][i]) for i in range(8)).mean()


def indexed_in_a_loop(params, x):
    return lax.fori_loop(0, 8, lambda i, h: jnp.tanh(h @ params["w"][i]), x).mean()


def flipped(params, x):
    return jnp.tanh(x @ params["w"][::-1]).mean()


@pytest.mark.parametrize("loss", [indexed, indexed_in_a_loop, flipped])
def test_the_gradient_of_a_stack_that_is_split_by_hand_is_scattered(loss):
    strategies = [FSDP, ash.Place({"w": P("dp")})]
    plan = check_on({"dp": 8}, strategies, sgd(loss), {"w": normal(8, 8, 8) / 3}, X)
    assert compiled_bytes(plan, "all-reduce") < 16


def test_a_recurrent_cells_gradients_are_scattered_before_they_are_clipped():
    model, x = linen.RNN(linen.LSTMCell(16)), shaped(8, 4, 16)
    params, clip = jax.eval_shape(model.init, jax.random.key(0), x), optax.clip_by_global_norm(1.0)

    def step(params, batch):
        grads = jax.grad(lambda p: model.apply(p, batch).mean())(params)
        return jax.tree.map(jnp.subtract, params, clip.update(grads, clip.init(params))[0])

    assert compiled_bytes(plan_on({"dp": 8}, [FSDP], step, params, x), "all-reduce") < 100


def listed_sampler(params, x):
    def next_token(x, _):
        for w in params["layers"]:
            x = jnp.tanh(x @ w)
        return x, x

    return lax.scan(next_token, x, length=10)[1]


def scanned_sampler(params, x):
    def next_token(state):
        x = lax.scan(lambda h, w: (jnp.tanh(h @ w), None), state[1], params["layers"])[0]
        return state[0] + 1, jnp.tanh(x @ params["head"])

    return lax.while_loop(lambda state: state[0] < 10, next_token, (0, x))[1]


@pytest.mark.parametrize(
    ("sampler", "params"),
    [
        (listed_sampler, {"layers": list(normal(3, 8, 8) / 3)}),
        (scanned_sampler, {"layers": normal(2, 8, 8) / 3, "head": normal(8, 8) / 3}),
    ],
)
def test_a_sampler_gathers_once_if_it_may_keep_the_weights(sampler, params):
    keeping = check_on({"dp": 2}, [ash.FSDP("dp", reshard_after_forward=False)], sampler, params, X)
    assert compiled_bytes(keeping, "all-gather") == 3 * 8 * 8 * 4 / 2
    notes = plan_on({"dp": 2}, [FSDP], sampler, params, X).notes
    assert any("test_forms_of_state.py" in n and "reshard_after_forward=False" in n for n in notes)


@pytest.mark.parametrize("strategies", [[FSDP], [DP, ash.Microbatch(2)], [DP, ash.Pipeline("pp")]])
def test_place_says_which_dimension_holds_the_rows(strategies):
    rows, params = ash.Place({"batch": P(None, "dp")}), list(normal(2, 8, 8) / 3)
    plan = check_on(
        {"pp": 2, "dp": 2}, [*strategies, rows], sgd(in_order), params, normal(5, 64, 8)
    )
    assert plan.placements["batch"].spec == P(None, "dp", None)
    assert sum(c.sent_bytes for c in plan.collectives if c.axes == ("dp",)) <= 3 * 2 * 8 * 8 * 4


def test_packed_weights_that_an_update_passes_on_are_split():
    def step(packed, x):
        return packed + jnp.zeros_like(packed), in_order(packed.reshape(8, 8) / 9, x)

    plan = check_on({"dp": 2}, [FSDP], step, integers(9, 64).astype(np.uint8), X)
    assert held_share(plan, "packed", (64,)) == 1 / 2


def test_a_mask_of_integers_beside_the_batch_is_no_weight():
    def step(params, batch, mask):
        def loss(params):
            return (jnp.tanh(batch @ params[0]) @ params[1] * mask).sum() / mask.sum()

        return jax.grad(loss)(params)

    pipeline = ash.Pipeline("pp", microbatches=2, schedule="1f1b")
    check_on({"pp": 2}, [pipeline], step, list(normal(2, 8, 8)), X, integers(2, 8, 8))
