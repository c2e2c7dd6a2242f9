"""ExpertParallel, on the ways in which people write a mixture of experts."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autoshard as ash
from tests.passes.small_models import planned, sgd, split_dims, trained, weights
from tests.support import DP, compiled_traffic, normal

EXPERTS, DIM, HIDDEN, SLOTS = 4, 8, 24, 3
EP = ash.ExpertParallel("ep", "experts")
BATCH = normal(8, 6, DIM)


def make_params(*stack):
    up, down, router = weights(
        (*stack, EXPERTS, DIM, HIDDEN), (*stack, EXPERTS, HIDDEN, DIM), (*stack, DIM, EXPERTS)
    )
    return {
        "experts": {"up": up, "down": down, "bias": normal(*stack, EXPERTS, DIM)},
        "router": router,
    }


def apply_each(experts, x):
    return jax.vmap(lambda w, x: jnp.tanh(x @ w["up"]) @ w["down"] + w["bias"])(experts, x)


def route(params, x):
    """Each token's gate, expert and slot there, counted along the dimension before the last."""
    probs = jax.nn.softmax(x @ params["router"])
    choice = jax.nn.one_hot(probs.argmax(-1), EXPERTS, dtype=jnp.int32)
    return probs.max(-1), probs.argmax(-1), (jnp.cumsum(choice, -2) * choice).sum(-1) - 1


def dispatch_mask(expert, slot, slots):
    return jax.nn.one_hot(expert, EXPERTS)[..., None] * jax.nn.one_hot(slot, slots)[..., None, :]


def grouped(params, x):
    gate, *place = route(params, x)
    mask = dispatch_mask(*place, SLOTS)
    y = apply_each(params["experts"], jnp.einsum("gsec,gsd->egcd", mask, x))
    return jnp.einsum("gsec,egcd->gsd", mask, y) * gate[..., None]


def scattered_in_groups(params, x):
    gate, expert, slot = route(params, x)
    rows = jnp.arange(len(x))[:, None]
    buffers = jnp.zeros((len(x), EXPERTS, SLOTS, DIM)).at[rows, expert, slot].add(x, mode="drop")
    y = apply_each(params["experts"], buffers.swapaxes(0, 1)).swapaxes(0, 1)
    return y.at[rows, expert, slot].get(mode="fill", fill_value=0) * gate[..., None]


def flat(layer):
    return lambda params, x: layer(params, x.reshape(-1, DIM)).reshape(x.shape)


@flat
def ungrouped(params, x):
    gate, *place = route(params, x)
    mask = dispatch_mask(*place, 12)
    y = apply_each(params["experts"], jnp.einsum("tec,td->ecd", mask, x))
    return jnp.einsum("tec,ecd->td", mask, y) * gate[:, None]


@flat
def scattered(params, x):
    gate, expert, slot = route(params, x)
    y = apply_each(
        params["experts"], jnp.zeros((EXPERTS, 12, DIM)).at[expert, slot].set(x, mode="drop")
    )
    return y.at[expert, slot].get(mode="fill", fill_value=0) * gate[:, None]


@flat
def ragged(params, x):
    gate, expert, _ = route(params, x)
    order, w = jnp.argsort(expert), params["experts"]
    counts = jnp.bincount(expert, length=EXPERTS)
    y = lax.ragged_dot(jnp.tanh(lax.ragged_dot(x[order], w["up"], counts)), w["down"], counts)
    return (y[jnp.argsort(order)] + w["bias"][expert]) * gate[:, None]


def dense(params, x):
    w, gates = params["experts"], jax.nn.softmax(x @ params["router"])
    hidden = jnp.tanh(jnp.einsum("bsd,edf->bsef", x, w["up"]))
    return jnp.einsum(
        "bse,bsed->bsd", gates, jnp.einsum("bsef,efd->bsed", hidden, w["down"]) + w["bias"]
    )


def looped(params, x):
    w, gates = params["experts"], jax.nn.softmax(x @ params["router"])
    return sum(
        gates[..., e, None] * (jnp.tanh(x @ w["up"][e]) @ w["down"][e] + w["bias"][e])
        for e in range(EXPERTS)
    )


@flat
def looked_up(params, x):
    gate, expert, _ = route(params, x)
    own = jax.tree.map(lambda w: w[expert], params["experts"])
    return apply_each(own, x) * gate[:, None]


def loss_of(layer):
    return lambda params, batch: jnp.mean((batch + layer(params, batch)) ** 2)


def scanned_loss(params, batch):
    return jnp.mean(lax.scan(lambda x, p: (x + grouped(p, x), None), batch, params)[0] ** 2)


def moves_weights(plan, axis="ep"):
    shapes = [f"{EXPERTS},{a},{b}]" for a, b in ((DIM, HIDDEN), (HIDDEN, DIM))]
    return any(axis in c.axes and any(s in c.reason for s in shapes) for c in plan.collectives)


def has_whole_stack(plan):
    program = plan.compile()[0].as_text()
    return any(f"f32[{EXPERTS},{a},{b}]" in program for a, b in ((DIM, HIDDEN), (HIDDEN, DIM)))


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.mark.parametrize("layer", [grouped, *slow(scattered_in_groups)])
def test_groups_are_dispatched_and_combined_by_all_to_all(layer):
    plan = trained(loss_of(layer), make_params(), BATCH, {"ep": 4}, EP)
    assert split_dims(plan, "ep") == {"experts": {"up": 0, "down": 0, "bias": 0}, "router": None}
    traffic = compiled_traffic(plan)
    assert "all-gather" not in traffic
    # The batch itself has no gradient to send back.
    assert traffic["all-to-all"].bytes == 3 * (EXPERTS * 8 * SLOTS * DIM * 4) // 4
    assert not has_whole_stack(plan)


@pytest.mark.parametrize("layer", [ragged, *slow(ungrouped, scattered, dense)])
@pytest.mark.parametrize("mesh", [{"dp": 2, "ep": 2}, *slow({"dp": 1, "ep": 4})], ids=str)
def test_other_dispatches_are_exact_and_leave_the_experts_in_place(layer, mesh):
    plan = trained(loss_of(layer), make_params(), BATCH, mesh, DP, EP)
    assert not has_whole_stack(plan)


@pytest.mark.slow
@pytest.mark.parametrize("layer", [looped, looked_up])
def test_picking_experts_out_is_exact_and_a_gather_is_reported(layer):
    plan = trained(loss_of(layer), make_params(), BATCH, {"ep": 4}, EP)
    assert has_whole_stack(plan)
    assert any("gathers experts" in note and "test_experts.py" in note for note in plan.notes)


def test_scanned_layers_have_their_experts_second():
    plan = planned(scanned_loss, make_params(4), BATCH, {"ep": 4}, EP)
    assert split_dims(plan, "ep")["experts"] == {"up": 1, "down": 1, "bias": 1}
    assert not moves_weights(plan)


@pytest.mark.parametrize("axes", [("ep", "dp"), *slow("dp", ("dp", "ep"))], ids=str)
def test_fsdp_shards_experts_over_its_other_axes(axes):
    plan = trained(loss_of(grouped), make_params(), BATCH, {"ep": 2, "dp": 2}, ash.FSDP(axes), EP)
    assert plan.placements["params.experts.up"].spec == P("ep", "dp", None)
    assert plan.placements["params.router"].spec == P(("dp", "ep") if "ep" in axes else "dp", None)
    assert not has_whole_stack(plan)
    assert max(c.bytes for c in plan.collectives if c.kind == "all-reduce") <= DIM * EXPERTS * 4


COMBINED = {
    "jit": ({"ep": 4}, [], {"lowering": "jit"}),
    "shared": ({"ep": 4}, [ash.FSDP("ep")], {}),
    "zero-1": ({"ep": 2, "dp": 2}, [ash.FSDP(("dp", "ep"), stage=1)], {}),
    "tensor": ({"ep": 2, "tp": 2}, [ash.TensorParallel("tp", sequence=True)], {}),
    "microbatch": ({"dp": 2, "ep": 2}, [ash.FSDP(("dp", "ep")), ash.Microbatch(2)], {}),
    "pipeline": ({"pp": 2, "dp": 2, "ep": 2}, [ash.FSDP("dp"), ash.Pipeline("pp")], {}),
    "context": ({"cp": 2, "ep": 2}, [ash.ContextParallel("cp")], {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COMBINED)
def test_with_other_strategies(name):
    mesh, others, options = COMBINED[name]
    plan = trained(scanned_loss, make_params(2), BATCH, mesh, EP, *others, **options)
    assert split_dims(plan, "ep")["experts"]["up"] == 1
    assert any(c.kind == "all-to-all" and c.axes == ("ep",) for c in plan.collectives)
    assert not moves_weights(plan)


def test_a_step_like_it_brings_its_tokens_to_the_experts_too():
    mesh, args = ash.make_mesh({"ep": 4}), (make_params(), BATCH)
    train = ash.parallelize(mesh, EP)(sgd(loss_of(grouped)))
    train.plan(*args)
    plan = ash.parallelize(mesh, ash.DataParallel("ep"), like=train)(loss_of(grouped)).plan(*args)
    assert not moves_weights(plan)


@pytest.mark.parametrize(
    ("mesh", "strategies", "message"),
    [
        ({"ep": 8}, [EP], "Dimension 0 of params.experts.* has size 4.*8 devices"),
        ({"ep": 4}, [ash.ExpertParallel("ep", "expert")], "Did you mean 'experts'"),
        ({"ep": 4}, [ash.ExpertParallel("ep", "router")], "covers no stack of experts"),
        ({"ep": 4}, [ash.ExpertParallel("ep", "**")], "params.router.*does not begin with the 4"),
        ({"ep": 4}, [EP, ash.DataParallel("ep")], "two conflicting roles"),
        ({"ep": 2, "b": 2}, [EP, ash.ExpertParallel("b", "experts")], "given twice"),
    ],
)
def test_mistakes_are_refused(mesh, strategies, message):
    with pytest.raises(ash.ShardingError, match=message):
        planned(loss_of(grouped), make_params(), BATCH, mesh, *strategies)
